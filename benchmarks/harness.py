"""Gradients to time the kernels on, a way to compare times on a noisy machine, and tables."""

import argparse
import re
import statistics
from collections.abc import Callable, Iterable, Sequence

import torch

from benchmarks.convergence.tasks import GPT, ByteGPT

ENTRIES = 25_600_000
STEPS = 4  # Different gradients in a stream.


def paired_ratio(
    ours: Callable[[int], float], peer: Callable[[int], float], pairs: int = 15, warm: int = 8
) -> float:
    """Time the two in turn, so that both meet the same noise, and return the median ratio."""
    for i in range(warm):
        ours(i)
    return statistics.median(ours(i) / peer(i) for i in range(pairs))


def streams() -> dict[str, tuple[list[int], list[torch.Tensor]]]:
    """Return each kind of data: its tensors' sizes, and some steps' flat gradients."""
    torch.manual_seed(0)
    heavy = torch.distributions.StudentT(2.0)
    task, model = GPT(), ByteGPT(width=512, layers=8, heads=8, context=486)
    task.batch, task.context = 1, 486
    real, generator = [], torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        model.zero_grad()
        task.loss(model, generator).backward()
        real.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    return {
        "Gaussian": ([ENTRIES], [torch.randn(ENTRIES) for _ in range(STEPS)]),
        "heavy-tailed": ([ENTRIES], [heavy.sample([ENTRIES]) for _ in range(STEPS)]),
        "GPT gradients": ([p.numel() for p in model.parameters()], real),
    }


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *rows))


def pattern(text: str) -> re.Pattern[str]:
    """An argument's type, for choosing rows."""
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"'{text}' is no regular expression: {error}") from None
