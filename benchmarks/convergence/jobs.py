"""Unlike models that train from scratch with AdamW, and unlike ways to train them."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.convergence.llama import ByteLlama
from benchmarks.convergence.tasks import Block, Llama, by_frequency, fashion, rank_of, tokens

WORDS = 4096


class LargeBatch(Llama):
    title, steps, batch = "the Llama at 8 times the batch", 200, 64


class ShortWarmUp(Llama):
    title, steps = "the Llama at a high rate, with a warm-up of 20 steps", 400

    def schedule(self, done: int, steps: int) -> float:
        return min(1, (done + 1) / 20) * (1 - done / steps)


@cache
def _words(split: str) -> torch.Tensor:
    """GPT-2's tokens, numbered by their frequency. The rarest share the last number."""
    name = "openai-community/gpt2"
    return by_frequency(name, 50257)[1][tokens(name, split)].clamp(max=WORDS - 1)


class Words(Llama):
    steps, batch = 400, 4

    def __init__(self, tied: bool) -> None:
        self.title, self._tied = f"Llama of {WORDS:,} words, {'tied' if tied else 'untied'}", tied

    def model(self) -> nn.Module:
        model = ByteLlama(self.width, self.layers, self.heads, self.context, WORDS)
        if self._tied:
            model.head[1].weight = model.tokens.weight
        return model

    def text(self, split: str) -> torch.Tensor:
        return _words(split)


class RacedWords(Words):
    """Its head's bias starts at the words' frequencies. Without that, a run this short is decided
    by when it happens to get past them.
    """

    steps, scored = 600, 256

    def model(self) -> nn.Module:
        model, counts = super().model(), self.text("train").bincount(minlength=WORDS) + 1
        model.head[1].bias = nn.Parameter((counts / counts.sum()).log())
        return model


class Experts(nn.Module):
    """Each token goes to two of them. The gates' means are kept for the balancing loss."""

    def __init__(self, width: int, count: int = 8) -> None:
        super().__init__()
        self.norm, self.router = nn.RMSNorm(width), nn.Linear(width, count, bias=False)
        self.up, self.down = (
            nn.ParameterList(torch.randn(shape) * 0.02 for _ in range(count))
            for shape in ((64, width), (width, 32))
        )

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        odds = self.router(x := self.norm(x)).softmax(2)
        gates = odds * (chosen := odds >= odds.topk(2).values[..., 1:])
        # All experts run on all tokens, which is quicker at this size, and the gates zero the rest.
        gate, up = F.linear(x, torch.cat([*self.up])).unflatten(2, (len(self.up), 2, -1)).unbind(3)
        mixed = (F.silu(gate) * up * gates[..., None]).flatten(2)
        imbalance = (odds.mean(1) * chosen.float().mean(1)).sum(1).mean() * len(self.up) / 2
        return F.linear(mixed, torch.cat([*self.down], 1)), imbalance


class MixtureLlama(ByteLlama):
    def __init__(self, width: int, layers: int, heads: int, context: int) -> None:
        super().__init__(width, layers, heads, context)
        self.experts = nn.ModuleList(Experts(width) for _ in range(layers))
        for layer in self.layers:
            del layer.gate_up, layer.down

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x, penalty = self.tokens(text[:, :-1]), 0.0
        for layer, experts in zip(self.layers, self.experts, strict=True):
            x = layer.attend(x, self.rotation)
            mixed, imbalance = experts(x)
            x, penalty = x + mixed, penalty + 0.01 * imbalance * torch.is_grad_enabled()
        return F.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten()) + penalty


class Mixture(Llama):
    title, steps = "mixture of 8 experts", 400

    def model(self) -> nn.Module:
        return MixtureLlama(self.width, self.layers, self.heads, self.context)


class VisionTransformer(nn.Module):
    def __init__(self, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.positions = nn.Parameter(torch.randn(16, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, heads, causal=False) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.patches(images).flatten(2).mT + self.positions).mean(1))


class ViT(Llama):
    """Fashion-MNIST. If its shards are `by_label`, a rank meets only 3 of the 10 classes."""

    steps, batch = 500, 12
    _HELD_OUT, _SHARDS = 5000, 4

    def __init__(self, by_label: bool) -> None:
        self.title = "the ViT on shards sorted by label" if by_label else "ViT on Fashion-MNIST"
        order = torch.argsort if by_label else lambda labels, **_: torch.arange(len(labels))
        self._order = cache(lambda: order(fashion("train")[1][self._HELD_OUT :], stable=True))

    def model(self) -> nn.Module:
        return VisionTransformer(self.width, self.layers, self.heads)

    def loss(self, model: nn.Module, *generators: torch.Generator) -> torch.Tensor:
        shards, (images, labels) = self._order().chunk(self._SHARDS), fashion("train")
        picks = self._HELD_OUT + torch.cat(
            [
                shards[rank_of(g)][torch.randint(len(shards[0]), (self.batch,), generator=g)]
                for g in generators
            ]
        )
        return F.cross_entropy(model(images[picks]), labels[picks])

    def score(self, model: nn.Module, split: str) -> float:
        data = (part[: self._HELD_OUT] for part in fashion("t10k" if split == "test" else "train"))
        batches = zip(*(part.split(250) for part in data), strict=True)
        return torch.stack([F.cross_entropy(model(x), y) for x, y in batches]).mean().item()
