"""The optimizers that the planner knows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.optim import Optimizer

Maker = Callable[[Sequence[torch.Tensor]], Optimizer]


class Kind(NamedTuple):
    title: str
    state: float  # Bytes for each parameter.
    stand_in: Maker  # It never steps.


def _named(name: str, **settings: object) -> Maker:
    """slimgrad knows other libraries' classes by name, so they need not be installed."""
    kind = type(name, (Optimizer,), {"step": lambda self: None})
    return partial(kind, defaults={"lr": 0.1, **settings})


_ADAM = {"betas": (0.9, 0.999)}

OPTIMIZERS = {
    "adam": Kind("Adam", 8, torch.optim.AdamW),
    "adamw": Kind("AdamW", 8, torch.optim.AdamW),
    "sgd": Kind("SGD", 4, partial(torch.optim.SGD, lr=0.1, momentum=0.9)),
    "muon": Kind("Muon", 4, _named("Muon", momentum=0.95)),
    "lion": Kind("Lion", 4, _named("Lion", betas=(0.9, 0.99))),
    "adafactor": Kind("Adafactor", 0, _named("Adafactor")),
    "adamw8bit": Kind("8-bit AdamW", 2, _named("AdamW8bit", **_ADAM)),
    "paged_adamw": Kind("paged AdamW", 8, _named("PagedAdamW", **_ADAM)),
    "schedule_free": Kind("schedule-free AdamW", 8, _named("AdamWScheduleFree", train_mode=True)),
    "prodigy": Kind("Prodigy", 16, _named("Prodigy", **_ADAM)),
}
