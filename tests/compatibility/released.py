"""The runs that release 0.1 saved. Fixtures are found by these names, so entries never change."""

import functools
import io
import json
import pickle
import tarfile
from pathlib import Path
from typing import NamedTuple

import torch

FIXTURES = Path(__file__).parents[1] / "fixtures/released_0_1"
BEFORE, AFTER = range(5), range(5, 10)  # The steps on each side of the save.
TOLERANCE = 1e-5


class Case(NamedTuple):
    spec: str
    optimizer: str = "sgd"
    stages: tuple[int, ...] = (0,)  # Of ZeRO.
    resume_as: str | None = None
    dtype: str = "fp32"
    deepspeed_only: bool = False
    changed: bool = False  # `resume_as` sets other values, so the unbroken run is no guide.

    @property
    def method(self):
        return self.spec.partition(":")[0]


EVERY = 0, 1, 2, 3
_only = functools.partial(Case, deepspeed_only=True)

METHODS = {
    "none": Case("none", stages=EVERY),
    "fp16": Case("fp16", stages=EVERY),
    "topk": Case("topk", stages=EVERY),
    "topk_keys": Case(
        "topk:density=0.1,values=int8,warmup_steps=2,exclude=bias,bucket_size=64,momentum=0.25",
        "adamw",
        (0, 2),
    ),
    "topk_in_warmup": Case("topk:density=0.1,values=sign,warmup_steps=7", stages=(3,)),
    "topk_two_way": Case("topk:density=0.1,two_way=true"),
    "topk_changed": Case(
        "topk:density=0.1",
        stages=(1,),
        resume_as="topk:density=0.2,values=fp32,bucket_size=64",
        changed=True,
    ),
    "threshold": Case("threshold", stages=EVERY),
    "threshold_density": Case("threshold:density=0.1", stages=()),
    "threshold_fixed": Case("threshold:threshold=1.25", stages=(2,)),
    "drift": Case("drift", "adamw"),
    "drift_keys": Case("drift:density=0.1,lead=0.5,decay=0.9,values=fp32,momentum=keep"),
    "drift_excluding": Case("drift:density=0.1,exclude=bias,warmup_steps=2,bucket_size=64"),
    "liec": Case("liec"),
    "liec_sign": Case("liec:codec=sign,block=64,period=4", "adamw"),
    "liec_topk": Case("liec:codec=topk,density=0.1,period=4"),
    "momentum_delta": Case("momentum_delta", stages=EVERY),
    "momentum_delta_sign": Case("momentum_delta:codec=sign,block=64", stages=(1,)),
    "momentum_delta_open": Case("momentum_delta:density=0.1,error_feedback=false", stages=(2,)),
    "momentum_delta_linear": Case("momentum_delta:density=0.1,predictor=linear", stages=EVERY),
    "momentum_delta_estk": Case("momentum_delta:density=0.1,predictor=estk", stages=EVERY),
    "cser": Case("cser"),
    "cser_keys": Case("cser:density=0.05,reset_density=0.2,period=3", "adamw"),
    "signsgd": Case("signsgd", stages=EVERY),
    "signsgd_beta": Case("signsgd:beta=0.5", stages=()),
    "co3": Case("co3", stages=EVERY),
    "co3_keys": Case("co3:values=fp8,decay=0.5", stages=()),
    "grid": Case("grid:step=0.25,levels=3,floor=true", stages=EVERY),
    "auto_adamw": Case("auto", "adamw", EVERY),
    "auto_sgd": Case("auto", "sgd", EVERY),
    "auto_given": Case("auto:density=0.2,values=fp32,momentum=0.25", "adamw", (0, 2), "auto"),
    "auto_changed": Case("auto", "adamw", (0,), "auto:density=0.2", changed=True),
    "auto_after_topk": Case("topk:density=0.2,two_way=true", "adamw", (0,), "auto"),
    "bf16_topk": _only("topk:density=0.1", stages=(1, 3), dtype="bf16"),
    "bf16_auto": _only("auto", "adamw", (2,), dtype="bf16"),
    "weights_sign": _only("topk:density=0.1,weights=sign", stages=(1,)),
    "weights_topk": _only("topk:density=0.1,weights=topk", stages=(2,)),
    "weight_density": _only("topk:density=0.1,weights=topk,weight_density=0.2", stages=(1,)),
    "residual_bf16": _only("topk:density=0.1,residual=bf16", stages=(0, 2)),
    "not_held": _only("topk:density=0.1,hold_gradients=false", stages=(2, 3)),
}

# Each group has one archive for each engine.
GROUPS = {"methods": METHODS}
# Release 0.1 forgets these keys under a bare `auto`. The records are of the unbroken runs.
_KEYS = "exclude=bias,bucket_size=64,warmup_steps"
GROUPS["auto_keys"] = {
    "auto_keys_adamw": Case(f"auto:{_KEYS}=2", "adamw", EVERY, "auto"),
    "auto_keys_sgd": Case(f"auto:{_KEYS}=2", "sgd", (0, 2), "auto"),
    "auto_keys_in_warmup": Case(f"auto:{_KEYS}=7", "adamw", (0, 3), "auto"),
}

# DeepSpeed itself changes the number of ranks only at stage 0.
ON_THREE = "topk", "topk_two_way", "drift", "liec_topk", "momentum_delta_estk", "auto_adamw"


class Saved(NamedTuple):
    """One case under one engine."""

    engine: str
    group: str
    name: str
    stage: int | None

    @property
    def case(self):
        return GROUPS[self.group][self.name]

    @property
    def folder(self):
        return self.name if self.stage is None else f"{self.name}_stage{self.stage}"

    @property
    def archive(self):
        return FIXTURES / f"{self.engine}_{self.group}.tar.xz"

    @property
    def on_three(self):
        return self.name in ON_THREE and not self.stage

    def unpack(self, root):
        for name, data in _contents(self.archive).items():
            if name.startswith(f"{self.folder}/"):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(data)
        return root / self.folder

    def record(self, name):
        """Return the `seed` of a run's gradients, and the `weights` that it reached."""
        data = _contents(self.archive)[f"{self.folder}/{name}.pt"]
        return torch.load(io.BytesIO(data), weights_only=True)


def saved_runs(engine):
    return [
        Saved(engine, group, name, stage)
        for group, cases in GROUPS.items()
        for name, case in cases.items()
        for stage in (case.stages if engine == "deepspeed" else [None])
        if engine == "deepspeed" or not case.deepspeed_only
    ]


@functools.cache
def _contents(archive):
    with tarfile.open(archive) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def specs():
    """Return, for the text of a spec, its `full` spelling and its `keys` in release 0.1."""
    return json.loads((FIXTURES / "specs.json").read_text())


def pickled_args():
    """Return, for the text of a spec, a script's `args` as release 0.1 pickled them."""
    return pickle.loads((FIXTURES / "args.pickle").read_bytes())


def assert_reached(weights, record):
    torch.testing.assert_close(weights, record["weights"], rtol=0, atol=TOLERANCE)
