"""What is compared, and over which settings. Within a study, every spec gets the same grid."""

from itertools import product
from typing import Any, NamedTuple

from benchmarks.convergence.training import ALONE, RANKS
from benchmarks.records import DRIFT
from slimgrad.methods.auto import SAFE


class Study(NamedTuple):
    task: str
    note: str
    grid: list[tuple[float, float]]  # Rate and momentum.
    specs: list[str]
    seeds: int = 3
    ranks: int = RANKS
    bracket: bool = False  # Whether to halve or double the rate until the best has two neighbours.
    node_size: int = 1  # The ranks that are alone together, in the lower reference.
    tuned: bool = True  # If not, those that compress run at dense's best setting.
    alone: str | None = None  # The lower reference's task, if it is another.


REFERENCES = ["none", ALONE]

# Each optimizer's usual momentum, and for each job the rate from which the search starts.
# The experts played no part in choosing the defaults, but for Muon's.
# On words, SGD gains little from more ranks.
_WITH_EACH = "llama", "tied", "vit", "lora150", "experts"
_SETTINGS = {
    "Adam": (0.9, [0.0025]),
    "AdamW": (0.9, [0.0025]),
    "RMSprop": (0.0, [0.00125]),
    "Muon beside AdamW": (0.95, [0.01, 0.01, 0.005, 0.004, 0.01]),
    "SGD": (0.9, [0.1, None, 0.1, 0.2, 0.2]),
    "Lion": (0.9, [0.0025, 0.00125, 0.000625, 0.0005, 0.00125]),
    "Adafactor": (0.0, [0.08, 0.08, 0.04, 0.08, 0.08]),
    "8-bit AdamW": (0.9, [0.0025, 0.0025, 0.0025, 0.002, 0.0025]),
    "schedule-free AdamW": (0.9, [0.005, 0.005, 0.005, 0.004, 0.005]),
    "Prodigy": (0.9, [1.0] * 5),
}
# Users do not tune again for `auto`, so it gets dense's rate.
_OPTIMIZERS = {
    f"{job}, {name}": Study(
        f"{job}, {name}",
        "",
        [(rate, momentum)],
        [*REFERENCES, "auto", *([SAFE] if name == "AdamW" else [])],
        seeds=2,
        bracket=name != "Prodigy",  # It finds its own rate.
        tuned=False,
    )
    for name, (momentum, rates) in _SETTINGS.items()
    for job, rate in zip(_WITH_EACH, rates, strict=False)
    if rate
}


def _job(task: str, rate: float, note: str = "", **others: Any) -> Study:
    """The search for the references' best rates starts at `rate`."""
    usual: dict[str, Any] = {"bracket": True, "tuned": False}
    return Study(task, note, [(rate, 0.9)], [*REFERENCES, "auto", DRIFT], **usual | others)


_JOBS = {
    "bytes": _job("llama", 0.0025),
    "tied": _job("tied", 0.005),
    "untied": _job("untied", 0.005),
    "experts": _job("experts", 0.005),
    "vit": _job("vit", 0.0025),
    "lora50": _job("lora50", 0.004),
    "lora300": _job("lora300", 0.002, seeds=1),
    "full50": _job("full50", 0.0004),
    "full300": _job("full300", 0.0002, seeds=1),
    # Few users search for the best rate, and at a lower one every step's length counts.
    "slow lora": _job("lora50", 5e-5, ", at Trainer's default rate", bracket=False),
    "slow full": _job("full50", 5e-5, ", at Trainer's default rate", bracket=False),
    "batch": _job("batch", 0.01),
    "warm-up": _job("warm-up", 0.02, bracket=False),
    "16 ranks": _job("llama", 0.005, ", on 16 ranks", ranks=16),
    # One rank alone would never see most classes, which would make any method look good.
    "sorted": _job("sorted", 0.0025, alone="vit"),
    # It confirms the defaults, and played no part in choosing them.
    "distilgpt2": _job("distilgpt2", 2e-4, ", at a usual rate", bracket=False, seeds=1),
}

# On models this small, these periods give 400x and 1,000x.
LOCAL = ["local_steps:period=5", "local_steps:period=13"]
_LOCAL = {
    f"local, {name}": study._replace(specs=[*REFERENCES, *LOCAL])
    for name, study in {
        "bytes": _JOBS["bytes"],
        "long": _job("long llama", 0.005, bracket=False, seeds=1),
        **{name: _JOBS[name] for name in ("tied", "vit", "sorted")},
        **{
            f"{name}, Muon": _OPTIMIZERS[f"{name}, Muon beside AdamW"] for name in ("llama", "tied")
        },
        # These three played no part in choosing the defaults.
        **{name: _JOBS[name] for name in ("untied", "experts")},
        "lora": _job("lora150", 0.002, seeds=2),
    }.items()
}

STUDIES = {
    "cnn": Study(
        "cnn",
        "",
        list(product((0.3, 0.55, 1.0), (0.5, 0.9))),
        [
            *REFERENCES,
            "auto",
            "topk",
            "threshold",
            "momentum_delta",
            "liec:codec=sign",
            "liec:codec=topk",
            "topk:two_way=true",
            "topk:density=0.0055,values=int8,two_way=true",
            "momentum_delta:density=0.0026,values=int8",
            "momentum_delta:density=0.0007,values=int8",
            "topk:density=0.001,values=sign",
            "drift:density=0.001",
        ],
    ),
    "gpt": Study(
        "gpt",
        "",
        [(0.003, 0.5), (0.006, 0.0), *product((0.006, 0.012), (0.5, 0.8))],
        [
            *REFERENCES,
            "drift:lead=0",
            "drift",
            "topk",
            "threshold",
            "topk:density=0.1",
            "topk:density=0.1,values=sign,momentum=0.5",
            "liec:codec=sign",
            "cser",
            "signsgd",
            "co3",
        ],
    ),
    # The script's first beta stays 0.9. The third line shows what dense gains from a lower one.
    **{
        f"auto{ranks}": Study(
            "llama",
            f", {ranks} ranks at dense's rate",
            [(0.005, 0.9), (0.01, 0.9)],
            [*REFERENCES, *["none:momentum=0.5"] * (ranks < 64), "auto"],
            seeds=3 if ranks < 64 else 1,
            ranks=ranks,
            bracket=True,
            tuned=False,
        )
        for ranks in (4, 16, 64)
    },
    "nodes": Study(
        "llama",
        ", 2 nodes of 2 ranks",
        [(0.0025, 0.9), (0.005, 0.9)],
        [*REFERENCES, "auto:node_size=2"],
        bracket=True,
        node_size=2,
        tuned=False,
    ),
    **_OPTIMIZERS,
    "edge": Study("cnn", ", at twice dense's best rate", [(2.0, 0.9)], [*REFERENCES, "auto"]),
    # Its authors' settings: no momentum, and one scale for all signs. The last two share a codec.
    "liec": Study(
        "cnn",
        ", momentum 0",
        [(0.3, 0.0), (0.6, 0.0)],
        [
            *REFERENCES,
            "liec:block=131072,period=32",
            "liec:block=131072,period=100",
            "liec:block=64,period=100",
            "topk:density=1,values=sign,two_way=true",
        ],
        seeds=1,
        bracket=True,
    ),
    # Each predictor has 30% fewer bytes than its `none`; Est-K also runs with as many entries.
    "predictors": Study(
        "cnn",
        ", momentum 0.99",
        list(product((0.15, 0.45, 1.35, 4.0), (0.99,))),
        [
            *REFERENCES,
            "momentum_delta:predictor=none",
            "momentum_delta:predictor=estk",
            "momentum_delta:predictor=estk,density=0.0041",
            "momentum_delta:predictor=none,error_feedback=false",
            "momentum_delta:predictor=linear,density=0.0068",
        ],
    ),
    **_JOBS,
    **_LOCAL,
}

GROUPS = {
    "jobs": [*_JOBS],
    "ranks": [name for name in STUDIES if name.startswith("auto")],
    "optimizers": [*_OPTIMIZERS],
    "local": [*_LOCAL],
}
