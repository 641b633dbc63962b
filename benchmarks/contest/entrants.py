"""Who takes part, and what may be tuned."""

from typing import NamedTuple

from benchmarks.convergence.training import ALONE


class Knob(NamedTuple):
    start: float
    ladder: tuple[float, ...]  # The value after the start is tried first.


class Entrant(NamedTuple):
    """`knobs` are tuned in their order. All but the optimizer's two are keys of the spec."""

    saving: int
    spec: str
    knobs: dict[str, Knob]
    races: bool = True


TASK = "raced words"
RATE = Knob(0.0025, tuple(0.0025 * 2.0**power for power in range(-5, 6)))
_BETA = Knob(0.9, (0.0, 0.5, 0.8, 0.9, 0.95))  # AdamW's first.
_DECAY = Knob(0.95, (0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999))
_OUTER = 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0, 4.0
_PERIODS = 2, 4, 8, 15, 30, 60

DENSE = Entrant(1, "none", {"rate": RATE, "beta": _BETA})
ONE_RANK = Entrant(0, ALONE, {"rate": RATE, "beta": _BETA})
REFERENCES = {"dense": DENSE, "one rank alone": ONE_RANK}

# The peers' defaults are for far larger models. They start from what suits a small one.
_DILOCO = {
    "rate": RATE,
    "outer_momentum": Knob(0.8, (0.0, 0.5, 0.8, 0.9, 0.95)),
    "outer_rate": Knob(0.7, _OUTER),
    "beta": _BETA._replace(start=0.8),
}
_SPARSELOCO = {
    "rate": RATE,
    "outer_rate": Knob(1.0, _OUTER),
    "period": Knob(8, _PERIODS),
    "beta": _BETA._replace(start=0.8),
    "decay": _DECAY,
}
_DEMO = {"rate": RATE, "decay": Knob(0.999, (0.9, 0.99, 0.999, 1.0)), "bits": Knob(2, (2, 16))}
_STREAMING = "DiLoCo:fragments=2,mix=0.5"

_LOCAL = {"rate": RATE, "momentum": Knob(0.0, (0.0, 0.5, 0.8)), "decay": _DECAY}
# Its steps are so short that 50 ms take several, and the ramp's would each wait for the link.
_FAR = "local_steps:period=13,delay=6,density=0.143,ramp=0"

ENTRANTS = {
    # Its choice for AdamW. Its fixed bytes weigh on so small a model.
    "auto": Entrant(85, "adam_residual", {"rate": RATE}),
    "local_steps at 400x": Entrant(400, "local_steps:period=5", _LOCAL),
    "local_steps with a delay of 6": Entrant(570, _FAR, _LOCAL),
    "local_steps at 980x": Entrant(980, "local_steps:period=13", _LOCAL, False),
    "DiLoCo at 100x": Entrant(100, "DiLoCo:period=12", _DILOCO),
    "Streaming DiLoCo at 100x": Entrant(100, f"{_STREAMING},period=12,delay=5", _DILOCO),
    "Streaming DiLoCo at 400x": Entrant(400, f"{_STREAMING},period=48,delay=10", _DILOCO),
    "SparseLoCo at 100x": Entrant(100, "SparseLoCo:saving=100", _SPARSELOCO),
    "SparseLoCo at 400x": Entrant(400, "SparseLoCo:saving=400", _SPARSELOCO),
    "SparseLoCo at 1,000x": Entrant(1000, "SparseLoCo:saving=1000", _SPARSELOCO, False),
    "DeMo at 100x": Entrant(100, "DeMo:saving=100", _DEMO),
    "PowerSGD": Entrant(13, "PowerSGD:rank=4", {"rate": RATE, "beta": _BETA}),
}
