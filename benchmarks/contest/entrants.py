"""Who takes part, and what may be tuned. Each starts from its authors' defaults."""

from typing import NamedTuple

from benchmarks.convergence.training import ALONE
from benchmarks.records import DRIFT
from slimgrad.plan.recommendation import PATIENT


class Knob(NamedTuple):
    start: float
    ladder: tuple[float, ...]  # The value after the start is tried first.


class Entrant(NamedTuple):
    """`knobs` are tuned in their order. All but the optimizer's two are keys of the spec."""

    saving: int
    spec: str
    knobs: dict[str, Knob]
    favour: tuple[tuple[str, float], ...] = ()  # Replaces what tuning found. For peers only.


RATE = Knob(0.0025, tuple(0.0025 * 2.0**power for power in range(-5, 6)))
_BETA = Knob(0.9, (0.0, 0.5, 0.8, 0.9, 0.95))  # AdamW's first.
_DECAY = Knob(0.95, (0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999))
_OUTER = 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0, 4.0
_PERIODS = 2, 4, 8, 15, 30, 60

DENSE = Entrant(1, "none", {"rate": RATE, "beta": _BETA})
ONE_RANK = Entrant(0, ALONE, {"rate": RATE, "beta": _BETA})
REFERENCES = {"dense": DENSE, "one rank alone": ONE_RANK}

_DILOCO = {
    "outer_momentum": Knob(0.9, (0.95, 0.9, 0.8, 0.5, 0.0)),
    "rate": RATE,
    "outer_rate": Knob(0.7, _OUTER),
    "beta": _BETA,
}
_DEMO = {"rate": RATE, "decay": Knob(0.999, (0.9, 0.99, 0.999, 1.0)), "bits": Knob(16, (2, 16))}


def _sparseloco(period: int) -> dict[str, Knob]:
    return {
        "outer_rate": Knob(1.0, _OUTER),
        "rate": RATE,
        "period": Knob(period, _PERIODS),
        "decay": _DECAY,
        "beta": _BETA,
    }


_LOCAL = {
    "rate": RATE,
    "outer_rate": Knob(2.5, (1.0, 1.7, 2.5, 3.5, 5.0, 7.0, 10.0, 14.0)),
    "decay": _DECAY,
}
_LOCAL_DENSER = _LOCAL | {"outer_rate": Knob(1.0, (1.0, 1.7, 2.5, 3.5, 5.0, 7.0))}
_LEADING = {"rate": RATE, "decay": _DECAY._replace(start=0.99)}

ENTRANTS = {
    # Its choice for AdamW. Its fixed bytes weigh on so small a model.
    "auto": Entrant(75, "adam_residual", {"rate": RATE}),
    "drift at 100x": Entrant(100, DRIFT, {"rate": RATE, "decay": _DECAY}),
    "local_steps at 100x": Entrant(100, "local_steps:period=4,density=0.24", _LOCAL_DENSER),
    "DiLoCo at 100x": Entrant(100, "DiLoCo:period=12", _DILOCO),
    # At the authors' period of 15, these bytes would carry half of all entries.
    # Its betas of 0.9 and 0.8 tie on the first seed, and the lower is far better on the others.
    "SparseLoCo at 100x": Entrant(100, "SparseLoCo:saving=100", _sparseloco(4), (("beta", 0.8),)),
    "DeMo at 100x": Entrant(100, "DeMo:saving=100", _DEMO),
    "PowerSGD": Entrant(12, "PowerSGD:rank=4", {"rate": RATE, "beta": _BETA}),
    "local_steps": Entrant(400, "local_steps:period=4", _LOCAL),
    "local_steps at 1,000x": Entrant(1000, "local_steps:period=10", _LOCAL),
    "local_steps with a delay of 3": Entrant(1000, PATIENT, _LOCAL),
    "drift at 1,000x": Entrant(1000, "drift:two_way=true,density=0.002", _LEADING),
    "DiLoCo at 1,000x": Entrant(1000, "DiLoCo:period=125", _DILOCO),
    "SparseLoCo at 1,000x": Entrant(1000, "SparseLoCo:saving=1000", _sparseloco(15)),
    "DeMo at 1,000x": Entrant(1000, "DeMo:saving=1000", _DEMO),
}
