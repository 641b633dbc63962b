"""Quality with DropIT. Stock's rates and schedules are used throughout."""

import math
import os
from collections.abc import Callable, Iterable
from functools import cache
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from tqdm import tqdm

import slimgrad
from benchmarks import records
from benchmarks.convergence.tasks import Block, _text, fashion
from benchmarks.harness import markdown
from benchmarks.journal import Journal
from slimgrad.dropit.options import parse_options

Run = tuple[str, str, int, float]  # Task, setting, seed, and a factor on the steps.

SETTINGS = "stock", "auto", "0.7", "0.9"
_JOURNAL = "dropit/accuracy.jsonl"


class SmallViT(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.positions = nn.Parameter(torch.randn(16, width) * 0.2)
        self.blocks = nn.Sequential(*(Block(width, 2, causal=False) for _ in range(3)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(images).flatten(2).mT + self.positions
        return self.head(self.blocks(tokens).mean(1))


def small_cnn() -> nn.Module:
    def unit(before: int, after: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]

    head = nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 3 * 3, 10)
    return nn.Sequential(*unit(1, 16, 2), *unit(16, 32, 2), *unit(32, 64, 1), *head)


class FineTuned(nn.Module):
    """DINOv2-small (Oquab et al., 2023), on images of 3 by 3 patches."""

    def __init__(self) -> None:
        super().__init__()
        self.body = hf.AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = nn.Linear(384, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = F.interpolate(images, 42, mode="bilinear").expand(-1, 3, -1, -1)
        return self.head(self.body(images).pooler_output)


def small_llama() -> nn.Module:
    size = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 3}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, num_attention_heads=4, **size))


class Images(NamedTuple):
    """Fashion-MNIST. The score is the test accuracy, in percent."""

    tested: int

    def loss(self, model: nn.Module, batch: int, generator: torch.Generator) -> torch.Tensor:
        images, labels = fashion("train")
        picks = torch.randint(len(labels), (batch,), generator=generator)
        return F.cross_entropy(model(images[picks]), labels[picks])

    def score(self, model: nn.Module) -> float:
        images, labels = (part[: self.tested] for part in fashion("t10k"))
        guesses = torch.cat([model(chunk).argmax(1) for chunk in images.split(250)])
        return 100 * (guesses == labels).double().mean().item()


class Text(NamedTuple):
    """Python's standard library, as bytes or as a tokenizer's words. The score is the test loss."""

    tokenizer: str | None
    context: int
    tested: int

    def loss(self, model: nn.Module, batch: int, generator: torch.Generator) -> torch.Tensor:
        windows = _tokens("train", self.tokenizer).unfold(0, self.context, 1)
        picked = windows[torch.randint(len(windows), (batch,), generator=generator)]
        return model(picked, labels=picked, use_cache=False).loss

    def score(self, model: nn.Module) -> float:
        windows = _tokens("test", self.tokenizer).unfold(0, self.context, self.context)
        chunks = windows[:: len(windows) // self.tested][: self.tested].split(8)
        return mean(model(chunk, labels=chunk).loss.item() for chunk in chunks)


@cache
def _tokens(split: str, tokenizer: str | None) -> torch.Tensor:
    if tokenizer is None:
        return _text(split).long()
    text = _text(split).numpy().tobytes().decode()
    return torch.tensor(hf.AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False).input_ids)


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    data: Images | Text
    steps: int
    batch: int
    rate: float  # Of AdamW.
    settings: tuple[str, ...] = SETTINGS
    seeds: int = 3


_GPT = "distilbert/distilgpt2"


def distilgpt2() -> nn.Module:
    return hf.AutoModelForCausalLM.from_pretrained(_GPT, dtype=torch.float32)


TASKS = {
    "small ViT": Task(SmallViT, Images(10_000), 1200, 64, 4e-3),
    "CNN": Task(small_cnn, Images(10_000), 1200, 64, 6e-3),
    "small Llama": Task(small_llama, Text(None, 64, 800), 800, 8, 3e-3, seeds=9),
    "DINOv2 fine-tune": Task(FineTuned, Images(2000), 80, 16, 4e-5, SETTINGS[:2]),
    "distilgpt2 fine-tune": Task(distilgpt2, Text(_GPT, 128, 32), 60, 2, 2e-4, SETTINGS[:2]),
}


def measure(run: Run) -> dict[str, float]:
    name, setting, seed, length = run
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    task, generator = TASKS[name], torch.Generator().manual_seed(seed)
    model, steps = task.model().train(), math.ceil(task.steps * length)
    groups = [{"params": model.parameters()}]
    if isinstance(model, FineTuned):  # A new head needs a higher rate.
        groups = [
            {"params": model.body.parameters()},
            {"params": model.head.parameters(), "lr": 3e-3},
        ]
    optimizer = torch.optim.AdamW(groups, task.rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min(1, 10 * (done + 1) / steps) * (1 - done / steps)
    )
    if setting != "stock":
        slimgrad.apply_dropit(model, setting)
    for _ in range(steps):
        optimizer.zero_grad()
        task.data.loss(model, task.batch, generator).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return {"score": task.data.score(model.eval())}


def runs_of(
    tasks: Iterable[str],
    settings: Iterable[str] = (),
    seeds: int | None = None,
    length: float = 1.0,
) -> list[Run]:
    """Without `settings` or `seeds`, each task has its own."""
    return [
        (name, setting, seed, length)
        for name in dict.fromkeys(tasks)
        for setting in dict.fromkeys(settings or TASKS[name].settings)
        for seed in range(seeds or TASKS[name].seeds)
    ]


def table(journal: Journal, runs: list[Run]) -> str:
    def cell(name: str, setting: str) -> str:
        found = [journal.results[run]["score"] for run in runs if run[:2] == (name, setting)]
        digits = 2 if isinstance(TASKS[name].data, Images) else 3
        return f"{np.mean(found):.{digits}f} ± {np.std(found, ddof=1):.{digits}f}" if found else ""

    names, settings = (dict.fromkeys(run[i] for run in runs) for i in range(2))
    return markdown(["setting", *names], ([s, *(cell(n, s) for n in names)] for s in settings))


def draw() -> str:
    journal, runs = Journal(records.PUBLISHED / _JOURNAL), runs_of(TASKS)
    journal.complete(runs, tqdm(disable=True))  # It only reads, so this names a missing run.
    return table(journal, runs)


def main() -> None:
    parser = records.parser("benchmarks.dropit.accuracy", __doc__)
    parser.add_argument("--task", choices=TASKS, action="append", help="default: all")
    parser.add_argument("--setting", action="append", default=[], help="stock, or as for --dropit")
    parser.add_argument("--seeds", type=int, help="default: each task's own")
    parser.add_argument("--length", type=float, default=1.0, help="a factor on the steps")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    if (args.seeds is not None and args.seeds < 2) or not args.length > 0 or args.workers < 1:
        parser.error("it takes 2 seeds or more, a length above 0, and 1 worker or more")
    try:
        for setting in set(args.setting) - {"stock"}:
            parse_options(setting)
    except slimgrad.ConfigError as error:
        parser.error(str(error))

    runs = runs_of(args.task or TASKS, args.setting, args.seeds, args.length)
    journal = Journal(args.records / _JOURNAL, measure, args.workers)
    with tqdm(total=len(runs), unit="run") as bar:
        journal.complete(runs, bar)
    print(table(journal, runs))


if __name__ == "__main__":
    main()
