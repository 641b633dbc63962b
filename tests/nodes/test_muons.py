"""Muon beside AdamW over nodes: torch's, and the classes that scripts bring along."""

import re
from functools import partial

import muon
import pytest
import torch
import torch.distributed as dist
from torch import nn

from slimgrad import ConfigError
from tests.comm import journal
from tests.launch import ALL, check, plan, register
from tests.models import assert_same, seeded
from tests.nodes.jobs import assert_one_model, start

CASES = {}
AUTO, LOCAL = "auto:ramp=10", "local_steps:ramp=10"


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, rank, step):
        x = torch.randn(96, 64, generator=seeded(rank, step))
        x = x.to(self.first.weight.dtype)
        return (self.second(self.first(x).tanh()) - x.roll(1, 1)).square().mean()


def _split(model):
    return ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))


class Pair:
    """It names its two optimizers, and is none itself."""

    def __init__(self, model, kind=torch.optim.Muon):
        matrices, rest = _split(model)
        self.muon, self.adamw = kind(matrices, 0.05, weight_decay=0.1), torch.optim.AdamW(rest)

    def step(self):
        self.muon.step()
        self.adamw.step()

    def zero_grad(self):
        self.muon.zero_grad()
        self.adamw.zero_grad()


class MuonWithAdam(muon.SingleDeviceMuonWithAuxAdam):
    def step(self, closure=None):  # Horovod and torch's checkpoints always pass one.
        super().step()


def combined(kind, model):
    matrices, rest = _split(model)
    own = {"params": matrices, "use_muon": True, "lr": 0.05, "weight_decay": 0.1}
    return kind([own, {"params": rest, "use_muon": False, "lr": 0.001}])


MAKERS = {
    "torch": Pair,
    "dealt": partial(Pair, kind=muon.Muon),
    "dealt_with_adam": partial(combined, muon.MuonWithAuxAdam),
    "with_adam": partial(combined, MuonWithAdam),
}


def _score(job):
    model = Layers()
    nn.utils.vector_to_parameters(job.weights(), list(model.parameters())[::-1])
    return model(0, -1).item()


def _assert_keeps_up(job, stock):
    """It trains as stock does, on few bytes, and no collective of its step leaves a node."""
    first = _score(job)
    stock.train(range(30))
    job.train(range(29))
    calls, sent = len(journal.CALLS), job.stats()["bytes_sent"]
    job.train([29])
    assert (job.state()["method"], "blocks=true" in job.state()["spec"]) == ("drift", True)
    assert job.stats()["bytes_sent"] - sent < 2_500  # Half is the summary. Dense, it is 16,640.
    for call in journal.CALLS[calls:]:
        crosses = len({member // 2 for member in call.members}) > 1
        assert not crosses or _entries(call) < 2_000, call
    assert first - _score(job) > 0.9 * (first - _score(stock)) > 0.3
    assert_one_model(job)


def _entries(call):
    return max((x for x in (*call.form, *(call.sent or ())) if isinstance(x, int)), default=0)


@register(CASES, *(("ddp", name) for name in MAKERS), ("fsdp", "torch"), ("fsdp", "with_adam"))
def auto_keeps_up_with_stock(kind, name, ranks):
    jobs = (start(kind, ranks, s, model=Layers, optimizer=MAKERS[name]) for s in (AUTO, None))
    _assert_keeps_up(*jobs)
    assert dist.get_world_size() == ranks.size


@register(CASES, ("dealt_with_adam", 2), ("dealt_with_adam", 1))
def matrices_that_were_dealt_out_take_the_same_steps(name, node_size, ranks):
    jobs = [
        start("ddp", ranks, AUTO, node_size, model=Layers, optimizer=MAKERS[each])
        for each in (name, "with_adam")
    ]
    for job in jobs:
        job.train(range(4))
    assert_same(*(job.weights() for job in jobs))
    jobs[0].hook.remove()
    jobs[0].train([4])
    assert_one_model(jobs[0])


@register(CASES, ("ddp",), ("fsdp",))
def a_run_resumes_bit_for_bit(kind, ranks):
    maker = MAKERS["with_adam"]
    job, resumed = (start(kind, ranks, AUTO, model=Layers, optimizer=maker) for _ in "ab")
    job.train(range(3))
    job.save(folder := ranks.folder / f"muon-{kind}")
    resumed.load(folder)
    for each in job, resumed:
        each.train(range(3, 6))
    assert_same(resumed.weights(), job.weights())


@register(CASES)
def under_horovod_it_keeps_up(ranks):
    jobs = (
        start("horovod", ranks, spec, model=Layers, optimizer=MAKERS["with_adam"])
        for spec in (AUTO, None)
    )
    _assert_keeps_up(*jobs)


_OWN = {"type": "Muon", "params": {"lr": 0.05, "adam_lr": 0.001, "weight_decay": 0.1}}
_OWN["params"]["torch_adam"] = True
_WIDE = {"dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}}


def _zero(kind, ranks, spec, node_size=2, **options):
    options = {"model": Layers, "optimizer": _OWN, "zero": {"reduce_scatter": False}} | options
    return start(kind, ranks, spec, node_size, **options)


@register(CASES, ("zero0", {}), ("zero1", _WIDE), ("zero2", {}), ("zero3", {}))
@torch.compiler.set_stance("force_eager")  # To compile its products would take minutes.
def deepspeeds_keeps_up(kind, options, ranks):
    _assert_keeps_up(*(_zero(kind, ranks, spec, **options) for spec in (AUTO, None)))


def _assert_local_steps_keep_up(job, stock):
    first = _score(job)
    for each in job, stock:
        each.train(range(60))
    (job.engine.module if hasattr(job, "engine") else job.model).eval()
    assert first - _score(job) > 0.9 * (first - _score(stock)) > 0.3
    assert_one_model(job)


@register(CASES, ("ddp", "dealt_with_adam"), ("fsdp", "torch"))
def local_steps_keep_up_with_stock(kind, name, ranks):
    jobs = (start(kind, ranks, s, model=Layers, optimizer=MAKERS[name]) for s in (LOCAL, None))
    _assert_local_steps_keep_up(*jobs)


@register(CASES, ("zero2",), ("zero3",))
@torch.compiler.set_stance("force_eager")
def deepspeeds_keeps_up_under_local_steps(kind, ranks):
    _assert_local_steps_keep_up(*(_zero(kind, ranks, spec) for spec in (LOCAL, None)))


@register(CASES, ("zero2",), ("zero3",))
@torch.compiler.set_stance("force_eager")
def deepspeeds_takes_the_steps_of_stage_0(kind, ranks):
    """So the cap on its momentum holds, though ZeRO reads that outside the step."""
    jobs = [_zero(each, ranks, "drift:lead=0,density=1,values=fp32") for each in (kind, "zero0")]
    before = jobs[0].weights()
    for job in jobs:
        job.train(range(8))
    ours, whole = (job.weights() - before for job in jobs)
    assert (ours - whole).norm() < 0.03 * whole.norm()


@register(CASES)
def deepspeeds_is_refused_where_it_would_be_wrong(ranks):
    with pytest.raises(ConfigError, match=r"whole matrices.*Give node_size"):
        _zero("zero2", ranks, "auto", 1)
    for spec in "topk", "auto:warmup_steps=2":
        with pytest.raises(ConfigError, match="can only share its steps"):
            _zero("zero2", ranks, spec)
    with pytest.raises(ConfigError, match="only DeepSpeed's own Muon"):
        _zero("zero1", ranks, "auto", optimizer=MAKERS["with_adam"])


PLAN = plan([name for name in CASES if not re.match("deepspeed|under", name)], {("ddp", 4): ALL})
PLAN += plan(["under_horovod_it_keeps_up[]"], {("horovod", 4): ALL})
PLAN += plan([name for name in CASES if name.startswith("deepspeed")], {("deepspeed", 4): ALL})


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "ranks", "name"), PLAN)
def test_on_real_ranks(engine, ranks, name):
    check(__name__, name, engine, ranks)
