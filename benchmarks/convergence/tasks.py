"""The models and their data."""

import gzip
import math
import os
import sysconfig
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.convergence.llama import ByteLlama
from benchmarks.convergence.optimizers import OPTIMIZERS, adamw

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@cache
def fashion(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(kind: str, header: int) -> torch.Tensor:
        data = gzip.decompress((FASHION / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data[header:]), dtype=torch.uint8)

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return (images / 255 - 0.286) / 0.353, read("labels-idx1", 8).long()


class CNN:
    """Fashion-MNIST with momentum SGD. The score is accuracy, in percent."""

    title, unit, best = "CNN on Fashion-MNIST, momentum SGD", "test accuracy (%)", max
    steps, batch, clip = 1500, 32, None
    _HELD_OUT = 5000  # Training images that only tuning sees.

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(1, 16, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, 64),
            nn.ReLU(),
            nn.Linear(64, 10),
        )

    def optimizer(self, model: nn.Module, rate: float, momentum: float) -> torch.optim.Optimizer:
        # The rate is that of an averaged momentum, so that one grid of rates suits any momentum.
        return torch.optim.SGD(model.parameters(), lr=rate * (1 - momentum), momentum=momentum)

    def loss(self, model: nn.Module, generator: torch.Generator) -> torch.Tensor:
        images, labels = fashion("train")
        picks = torch.randint(self._HELD_OUT, len(labels), (self.batch,), generator=generator)
        return F.cross_entropy(model(images[picks]), labels[picks])

    def score(self, model: nn.Module, split: str) -> float:
        images, labels = fashion("t10k" if split == "test" else "train")
        size = len(labels) if split == "test" else self._HELD_OUT
        guesses = torch.cat([model(chunk).argmax(1) for chunk in images[:size].split(500)])
        return 100 * (guesses == labels[:size]).double().mean().item()

    def diverged(self, score: float) -> bool:
        return score < 15  # Always naming one class scores about 10.


@cache
def _text(split: str) -> torch.Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    splits = ["test", "tune", *["train"] * 10]
    chosen = [file for i, file in enumerate(files) if splits[i % len(splits)] == split]
    return torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, chosen))), dtype=torch.uint8)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool = True) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteGPT(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(256, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each byte from those before it."""
        x = self.blocks(F.embedding(text[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy(
            F.linear(self.norm(x), self.tokens).flatten(0, 1), text[:, 1:].flatten()
        )


class GPT:
    """Python's standard library, byte by byte, with AdamW. The score is the loss, in nats."""

    title, unit, best = "Byte-level GPT on Python source, AdamW", "test loss", min
    steps, batch, context, clip = 600, 8, 32, None

    def model(self) -> nn.Module:
        return ByteGPT(width=64, layers=2, heads=4, context=self.context)

    def optimizer(self, model: nn.Module, rate: float, momentum: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), rate, betas=(momentum, 0.99), fused=True)

    def loss(self, model: nn.Module, *generators: torch.Generator) -> torch.Tensor:
        """Each generator draws one rank's batch."""
        text, shape = _text("train"), (self.batch,)
        starts = [torch.randint(len(text) - self.context, shape, generator=g) for g in generators]
        return model(self._windows(text, torch.cat(starts)))

    def score(self, model: nn.Module, split: str) -> float:
        text = _text(split)
        starts = torch.linspace(0, len(text) - self.context - 2, 1024).long()
        return torch.stack([model(self._windows(text, s)) for s in starts.split(64)]).mean().item()

    def diverged(self, score: float) -> bool:
        return not math.isfinite(score)

    def _windows(self, text: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        return text[starts[:, None] + torch.arange(self.context + 1)].long()


class Llama(GPT):
    """The usual recipe: betas of 0.9 and 0.95, weight decay of 0.1, and clipping at 1."""

    title = "Byte-level Llama on Python source, AdamW"
    steps, clip = 1000, 1.0
    width, layers, heads = 64, 2, 4

    def model(self) -> nn.Module:
        return ByteLlama(self.width, self.layers, self.heads, self.context)

    def optimizer(self, model: nn.Module, rate: float, momentum: float) -> torch.optim.Optimizer:
        return adamw(model.parameters(), rate, momentum)


class LargerLlama(Llama):
    title = "The Llama with 5.3M parameters"
    width, layers, heads = 320, 5, 5


class LlamaWith(Llama):
    steps = 500

    def __init__(self, optimizer: str) -> None:
        self.title = f"Byte-level Llama on Python source, {optimizer}"
        self.optimizer = OPTIMIZERS[optimizer]


class FineTune(GPT):
    """distilgpt2 (Hugging Face, 82M parameters) on the same text, without dropout."""

    title = "Fine-tuning distilgpt2 on Python source, AdamW"
    steps, batch, context = 300, 2, 32
    _NAME = "distilbert/distilgpt2"

    def model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self._NAME, use_cache=False).eval()

    def loss(self, model: nn.Module, *generators: torch.Generator) -> torch.Tensor:
        windows = self._all_windows("train")
        picks = [torch.randint(len(windows), (self.batch,), generator=g) for g in generators]
        batch = windows[torch.cat(picks)]
        return model(batch, labels=batch).loss

    def score(self, model: nn.Module, split: str) -> float:
        windows = self._all_windows(split)
        batches = windows[torch.linspace(0, len(windows) - 1, 320).long()].split(16)
        return torch.stack([model(batch, labels=batch).loss for batch in batches]).mean().item()

    @classmethod
    @cache
    def _all_windows(cls, split: str) -> torch.Tensor:
        from transformers import AutoTokenizer

        # Runs of spaces would be most of the tokens.
        words = _text(split).numpy().tobytes().decode(errors="replace").split()
        text = " ".join(" ".join(words[at : at + 200]) for at in range(0, len(words), 1000))
        tokens = AutoTokenizer.from_pretrained(cls._NAME)(text, verbose=False).input_ids
        return torch.tensor(tokens).unfold(0, cls.context, cls.context)


TASKS = {
    "cnn": CNN(),
    "gpt": GPT(),
    "llama": Llama(),
    "larger llama": LargerLlama(),
    **{f"llama, {name}": LlamaWith(name) for name in OPTIMIZERS},
    "finetune": FineTune(),
}
