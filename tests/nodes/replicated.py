"""Nodes under DDP and Horovod, where each rank holds the whole model."""

import itertools

import pytest
import torch
import torch.distributed as dist

from slimgrad import ConfigError
from slimgrad.checkpoint.disks import Disks
from slimgrad.comm.transport import TorchTransport
from tests.comm import journal
from tests.launch import plan, register
from tests.models import adam, assert_same
from tests.nodes import common
from tests.nodes.common import LOSSLESS, LOSSY, assert_equals_stock
from tests.nodes.jobs import Real, assert_one_model, launched_on, start, with_key

CASES = {}


def kind_of(ranks):
    return "horovod" if hasattr(ranks, "hvd") else "ddp"


def case(function):
    CASES[function.__name__] = lambda ranks: function(kind_of(ranks), ranks)


for each in common.CASES:
    case(each)


@case
def strided_and_narrow_parameters_equal_stock(kind, ranks):
    specs = LOSSLESS["topk"], LOSSLESS["drift"]
    if kind == "ddp":  # Stock Horovod takes neither.
        assert_equals_stock(
            kind, ranks, specs, model=lambda: Real().to(memory_format=torch.channels_last)
        )
        assert_equals_stock(kind, ranks, specs, 0.02, model=lambda: Real().bfloat16())
    job = start(kind, ranks, "auto", model=lambda: Real().bfloat16(), optimizer=adam)
    job.train(range(3))
    assert_one_model(job)


@case
def a_branch_that_one_rank_skips_equals_stock(kind, ranks):
    options = {"find_unused_parameters": True} if kind == "ddp" else {}
    jobs = [start(kind, ranks, spec, **options) for spec in (None, LOSSLESS["two_way"])]
    for job in jobs:
        job.train(range(3), branch=ranks.rank != 1)
    torch.testing.assert_close(*(job.weights() for job in jobs))


@case
def a_bucket_may_be_empty_on_some_ranks(kind, ranks):
    def model():
        made = Real()
        made.head = torch.nn.Linear(20, 1)
        for p in made.head.parameters():
            p.data.fill_(0.1)
        return made

    alone = "head.bias", "conv,norm,branch,head.weight"  # In a dense bucket, or a compressed one.
    for spec, exclude in itertools.product(LOSSY.values(), alone):
        job = start(kind, ranks, with_key(spec, f"exclude={exclude}"), model=model)
        job.train(range(3))
        job.hook.average_parameters()
        assert_one_model(job)


@case
def liec_is_averaged_for_one_rank_that_asks(kind, ranks):
    job = start(kind, ranks, "liec:period=100")
    job.train(range(3))
    replicas = ranks.gather(job.weights())
    assert torch.equal(replicas[0], replicas[1])
    assert not torch.equal(replicas[0], replicas[2])
    if ranks.rank == 0:
        job.model.eval()
        torch.testing.assert_close(job.weights(), sum(replicas) / ranks.size)
    ranks.gather(torch.zeros(1))
    job.hook.remove()
    assert_one_model(job)


@case
def auto_goes_on_without_nodes_as_it_began(kind, ranks):
    """As a run of an earlier release does, whose ranks each saved their own state."""
    job = start(kind, ranks, "auto", None, optimizer=adam)
    job.train(range(3))
    with launched_on(ranks, *[2] * (ranks.size // 2)):
        resumed = start(kind, ranks, "auto", None, optimizer=adam)
    job.save(folder := ranks.folder / "began")
    resumed.load(folder)
    resumed.hook.load_state_dict(job.state())
    for each in (job, resumed):
        each.train(range(3, 6))
    assert_same(resumed.weights(), job.weights())
    with pytest.raises(ConfigError, match="saved with node_size=1, and this run has 2"):
        start(kind, ranks, "auto", optimizer=adam).hook.load_state_dict(job.state())


@case
def remove_goes_back_to_stock(kind, ranks):
    job = start(kind, ranks, "auto", optimizer=adam)
    job.train(range(3))
    job.hook.remove()
    job.train(range(3, 6))
    assert_one_model(job)


@register(CASES)
def control_messages_need_only_a_ring(ranks):
    """NCCL connects every pair of ranks for an all-to-all. Steps may have some within subgroups."""
    folder, job = ranks.folder / "ring", start("ddp", ranks, "auto", optimizer=adam)
    job.train(range(2))
    first_after_steps = len(journal.CALLS)
    job.save(folder)
    for node_size in 2, 1:
        start("ddp", ranks, "auto", node_size, optimizer=adam).load(folder)
    with pytest.raises(ConfigError, match="the ranks differ"):
        start("ddp", ranks, "topk" if ranks.rank else "fp16:warmup_steps=1")
    with pytest.raises(ConfigError, match="No such file"):
        job.hook.load(folder / "absent.pt")
    (disk := folder / str(ranks.rank)).mkdir()
    (disk / f"from{ranks.rank}").write_text("x" * ranks.rank)
    Disks(TorchTransport(), torch.device("cpu")).fetch(disk, lambda *_: True)
    assert len(list(disk.iterdir())) == ranks.size
    assert len(journal.CALLS) > first_after_steps
    for index, call in enumerate(journal.CALLS):
        of_a_step = index < first_after_steps and len(call.members) < ranks.size
        assert of_a_step or call.form[0] not in ("all_to_all", "gather", "scatter"), call


@register(CASES)
def part_of_the_job_has_nodes_of_its_own(ranks):
    members = [0, 1, 4, 5] if ranks.size == 6 else list(range(4))
    if kind_of(ranks) == "ddp":
        options = {"process_group": dist.new_group(members)}
    else:
        options = {"process_set": ranks.hvd.add_process_set(members)} if ranks.size == 6 else {}
    if ranks.rank in members:
        specs = None, LOSSLESS["drift"]
        jobs = [start(kind_of(ranks), ranks, spec, **options) for spec in specs]
        for job in jobs:
            job.train(range(3))
        torch.testing.assert_close(*(job.weights() for job in jobs))
    ranks.gather(torch.zeros(1))  # Horovod ends for all when one rank is done.


# Horovod's waits spin, which is slow with more ranks than cores. DDP has the long cases.
_HOROVOD = {
    ("horovod", 4): "follows|are_clipped|an_inf|resumes|stats|one_node|narrow|branch|liec|began"
}
_HOROVOD["horovod", 6] = None
PLAN = plan(CASES, common.on_four_or_six("ddp", f"{common.ON_SIX}|part_of") | _HOROVOD)
# The journal has torch's calls alone. tests/comm/test_objects.py holds any transport to a ring.
PLAN = [row for row in PLAN if not (row[0] == "horovod" and "only_a_ring" in row[2])]
