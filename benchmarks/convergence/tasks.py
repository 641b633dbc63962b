"""The models and their data."""

import gzip
import math
import os
import sysconfig
from copy import copy
from functools import cache, partial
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


def source(seed: int, rank: int) -> torch.Generator:
    """It draws one rank's batches."""
    return torch.Generator().manual_seed(1000 * seed + rank)


def rank_of(generator: torch.Generator) -> int:
    return generator.initial_seed() % 1000


def rate_factor(done: int, steps: int, decays: bool = True) -> float:
    """A linear warm-up over 5% of the steps, and a cosine decay."""
    cosine = math.cos(math.pi * done / steps) if decays else 1
    return min(1, (done + 1) / (0.05 * steps)) * (1 + cosine) / 2


class Task:
    pretrained = False

    def schedule(self, done: int, steps: int) -> float:
        return rate_factor(done, steps)


class CNN(Task):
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


def source_files() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


@cache
def _text(split: str) -> torch.Tensor:
    splits = ["test", "tune", *["train"] * 10]
    chosen = [file for i, file in enumerate(source_files()) if splits[i % len(splits)] == split]
    return torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, chosen))), dtype=torch.uint8)


@cache
def tokens(model: str, split: str) -> torch.Tensor:
    """The same text under a model's tokenizer, without the runs of spaces that fill most of it."""
    from transformers import AutoTokenizer

    words = _text(split).numpy().tobytes().decode(errors="replace").split()
    text = " ".join(words)
    return torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)


@cache
def by_frequency(model: str, words: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return its tokens from the commonest down, and each token's place among them."""
    order = tokens(model, "train").bincount(minlength=words).argsort(descending=True, stable=True)
    return order, order.argsort()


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


class GPT(Task):
    """Python's standard library, byte by byte, with AdamW. The score is the loss, in nats."""

    title, unit, best = "Byte-level GPT on Python source, AdamW", "test loss", min
    steps, batch, context, clip = 600, 8, 32, None
    scored = 1024  # Windows of text.

    def model(self) -> nn.Module:
        return ByteGPT(width=64, layers=2, heads=4, context=self.context)

    def optimizer(self, model: nn.Module, rate: float, momentum: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), rate, betas=(momentum, 0.99), fused=True)

    def loss(self, model: nn.Module, *generators: torch.Generator) -> torch.Tensor:
        """Each generator draws one rank's batch."""
        text, shape = self.text("train"), (self.batch,)
        starts = [torch.randint(len(text) - self.context, shape, generator=g) for g in generators]
        return self.predict(model, self._windows(text, torch.cat(starts)))

    def score(self, model: nn.Module, split: str) -> float:
        text = self.text(split)
        starts = torch.linspace(0, len(text) - self.context - 2, self.scored).long()
        losses = [self.predict(model, self._windows(text, s)) for s in starts.split(64)]
        return torch.stack(losses).mean().item()

    def text(self, split: str) -> torch.Tensor:
        return _text(split)

    def predict(self, model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
        return model(windows)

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


class LongLlama(Llama):
    title, steps = "the Llama for 3,000 steps", 3000


class LargerLlama(Llama):
    title = "The Llama with 5.3M parameters"
    width, layers, heads = 320, 5, 5


def with_optimizer(job: GPT, name: str, steps: int | None = None) -> GPT:
    """Return the same job under one of `OPTIMIZERS`."""
    job = copy(job)
    job.title = f"{job.title.removesuffix(', AdamW')}, {name}"
    job.optimizer, job.steps = OPTIMIZERS[name], steps or job.steps
    if "schedule-free" in name:
        job.schedule = partial(rate_factor, decays=False)
    return job
