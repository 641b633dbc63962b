"""A fine-tune of a few parameters under ZeRO stage 3, whose frozen weights must stay at home."""

import contextlib
import copy
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ds_plugins
from slimgrad import ConfigError
from tests.comm import journal
from tests.ds_plugins.running import configure
from tests.launch import plan, register
from tests.models import adam, assert_same, seeded
from tests.nodes.jobs import assert_one_model, launched_on, logged, owed, start

CASES = {}
WIDTH = 256
_SAVES = {"stage3_gather_16bit_weights_on_model_save": True}


class Adapted(nn.Module):
    """As PEFT does, it adds the adapters after the base is loaded. Each rank draws its own."""

    def __init__(self, zero_init):
        super().__init__()
        torch.manual_seed(0)
        early = partial(deepspeed.zero.Init, config_dict_or_path=configure(None, 3))
        with early(dtype=torch.float32) if zero_init else contextlib.nullcontext():
            self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        torch.manual_seed(dist.get_rank())
        self.down, self.up = nn.Linear(WIDTH, 1, bias=False), nn.Linear(1, WIDTH, bias=False)

    def forward(self, rank, step):
        x = torch.randn(4, WIDTH, generator=seeded(rank, step))
        return (self.base(x) + self.up(self.down(x))).square().mean()


def fine_tune(ranks, host, spec="auto", zero_init=False, **options):
    model = partial(Adapted, zero_init)
    with launched_on(ranks, *[host] * (ranks.size // host)), logged() as lines:
        job = start("zero3", ranks, spec, None, model=model, zero=_SAVES, **options)
    return job, " ".join(lines)


def bytes_between_hosts(calls, host):
    """Count what this rank has put into collectives that reach another host."""
    total = 0
    for call in calls:
        if len({rank // host for rank in call.members}) > 1 and len(call.form) > 1:
            entries = sum(call.sent) if call.sent else call.form[2]
            total += entries * getattr(torch, call.form[1].removeprefix("torch.")).itemsize
    return total


def traffic(job, host, folder):
    first = len(journal.CALLS)
    job.train(range(2))
    with torch.no_grad():
        job.engine(0, 0)
    job.save(folder)
    job.load(folder)
    job.engine.save_16bit_model(folder)
    with deepspeed.zero.GatheredParameters(job.model.parameters(), modifier_rank=0):
        pass  # As scripts do to save the adapters.
    job.train([2])
    return bytes_between_hosts(journal.CALLS[first:], host)


@register(CASES, (2, False), (2, True), (1, False), (1, True))
def frozen_weights_stay_on_their_host(host, zero_init, ranks):
    job, told = fine_tune(ranks, host, zero_init=zero_init, optimizer=adam)
    assert job.state()["method"] == "adam_residual"
    assert "uncompressed" not in told
    assert ranks.rank or ("keeps the whole model on each rank" in told) == (host == 1)
    assert_one_model(job)
    before = job.weights()
    disk = ranks.folder / f"{host}{zero_init}" / f"host{ranks.rank // host}"
    assert traffic(job, host, disk) < 4 * WIDTH**2 / ranks.size / 2  # Half of a stock partition.
    assert 0 < (job.weights() != before).sum() <= 2 * WIDTH
    assert_one_model(job)


@register(CASES)
def where_they_must_cross_the_start_says_so(ranks):
    for host, spec in (1, "auto:node_size=1"), (2, "topk"), (1, "auto:residual=bf16"):
        job, told = fine_tune(ranks, host, spec)
        assert (
            ranks.rank or 'uncompressed. If one host can hold the model, write just "auto"' in told
        )
    assert traffic(job, 1, ranks.folder / "crossing") > 4 * WIDTH**2
    job, told = fine_tune(ranks, ranks.size, optimizer=adam)
    assert "uncompressed" not in told
    assert ranks.rank or "the optimizer is split over all ranks" in told


@register(CASES)
def nodes_of_one_rank_resume_and_come_and_go(ranks):
    flat, _ = fine_tune(ranks, 1, "auto:node_size=1", optimizer=adam)
    flat.train(range(2))
    flat.save(folder := ranks.folder / "flat")
    job, _ = fine_tune(ranks, 1, optimizer=adam)
    job.load(folder)
    assert_same(job.weights(), flat.weights())
    torch.testing.assert_close(owed(job), owed(flat))

    job, resumed = (fine_tune(ranks, 1, optimizer=adam)[0] for _ in range(2))
    job.train(range(2))
    job.save(folder := ranks.folder / "alone")
    for each in resumed, flat:
        each.load(folder)
        assert_same(each.weights(), job.weights())
    for each in job, resumed, flat:
        each.train(range(2, 4))
    assert_same(resumed.weights(), job.weights())


@register(CASES, (2, 3), (1, 3), (2, 0))
def a_model_with_no_optimizer_stays_on_its_host(host, stage, ranks):
    expected = (stock := Adapted(False)).base(x := torch.ones(WIDTH))
    with launched_on(ranks, *[host] * (ranks.size // host)), logged() as lines:
        config = configure("auto", stage)
        engine, *_ = ds_plugins.initialize(model=copy.deepcopy(stock.base), config=config)
        assert not any("no optimizer" in line for line in lines)
        ds_plugins.initialize(model=stock, config=config)
    assert ranks.rank or any("has no optimizer, so nothing of it is" in line for line in lines)
    first = len(journal.CALLS)
    torch.testing.assert_close(engine(x), expected)
    assert bytes_between_hosts(journal.CALLS[first:], host) < WIDTH
    assert ds_plugins.stats(engine)["bytes_sent"] == 0
    if stage:
        with deepspeed.zero.GatheredParameters(engine.module.bias, modifier_rank=0):
            engine.module.bias.data += ranks.rank == 0
        torch.testing.assert_close(engine(x), expected + 1)
        with pytest.raises(ConfigError, match="Load its weights before initialize"):
            engine.load_checkpoint(ranks.folder)


PLAN = plan(CASES, {("deepspeed", 4): r"^(?!.*\[2, True)", ("deepspeed", 6): r"\[2, True"})
