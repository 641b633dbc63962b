"""Local steps between nodes, under every engine."""

import copy
import math
import sys
from functools import partial
from itertools import cycle, product
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method

from slimgrad import kernels
from slimgrad.errors import MessageError
from tests.comm import journal
from tests.models import adam, assert_same, flat, sgd
from tests.nodes import common
from tests.nodes.jobs import Real, Streamed, assert_one_model, launched_on, logged, owed, start

SPEC = "local_steps:ramp=6,bucket_size=150"


def model_of(job):
    return job.engine.module if hasattr(job, "engine") else job.model


def shared_weights(job):
    model_of(job).eval()
    found = job.weights()
    model_of(job).train()
    return found


def each_shard_follows_the_method(kind, ranks, **options):
    """Its buckets would differ from those of the shards alone, so there is one."""
    for spec in "local_steps:ramp=6,period=3", "local_steps:values=fp32,density=0.2,outer_rate=2":
        job = start(kind, ranks, spec, model=Streamed, **options)
        before = job.weights()
        job.train(range(11))
        assert (shared_weights(job) - before).abs().max() > 0.1
        assert_one_model(job)
        torch.testing.assert_close(*common._between_nodes(spec, job, sgd, range(11)))


def the_ranks_of_a_node_train_one_model_ahead_of_the_shared_one(kind, ranks, **options):
    job = start(kind, ranks, f"{SPEC},exclude=head.bias", optimizer=adam, clip=1.0, **options)
    job.train(range(14))
    if kind != "zero3":  # To gather its weights is to ask for the shared ones.
        own = ranks.gather(job.weights())
        assert_same(own[0], own[1])
        assert not own[0].equal(own[2])
    first = shared_weights(job)
    assert_one_model(job)
    job.train(range(14, 60))
    assert not shared_weights(job).equal(first)
    assert_one_model(job)
    assert job.stats()["steps"] == 60
    assert 1 / ranks.size < job.state()["scalars"]["outer.agreement"] < 1


def one_rank_alone_sees_the_shared_weights(kind, ranks, **options):
    """Under ZeRO stage 3 it holds only the small parameters whole."""
    job = start(kind, ranks, SPEC, optimizer=adam, **options)

    def held():
        tensors = model_of(job).state_dict().values()
        return flat(getattr(tensor, "_local_tensor", tensor) for tensor in tensors)

    for steps in range(9), range(9, 14), range(14, 16):
        job.train(steps)
        alone = held() if ranks.rank == 1 else None
        torch.distributed.barrier() if kind != "horovod" else ranks.gather(torch.ones(1))
        everyone = ranks.gather(torch.nn.functional.pad(own := held(), (0, 999 - len(own))))
        assert_same(everyone[1], everyone[3])
        assert ranks.rank != 1 or (len(alone) and alone.equal(own))
        assert_one_model(job)


def a_pass_without_backward_leaves_no_own_weights_to_evaluate(kind, ranks):
    """FSDP then keeps weights gathered: the outermost module's, or all if it is told to."""
    ways = product(["__call__", "predict"], repeat=2)
    for options, (before, after) in zip(cycle([{}, {"reshard_after_forward": False}]), ways):
        losses = []
        for passes, by_eval in (0, True), (1, True), (1, False):
            model = Real if options else Streamed
            job = start(kind, ranks, SPEC, optimizer=adam, model=model, **options)
            job.model.predict = job.model.forward
            register_fsdp_forward_method(job.model, "predict")
            job.train(range(9))
            with torch.no_grad():
                for _ in range(passes):
                    getattr(job.model, before)(0, 0)
                job.model.eval() if by_eval else job.hook.average_parameters()
                losses.append(getattr(job.model, after)(0, 0).item())
        assert len(set(losses)) == 1, losses


def a_nan_in_one_node_reaches_no_weight(kind, ranks):
    """The script does not skip."""
    for poison in math.nan, math.inf:
        job = start(kind, ranks, SPEC, model=Streamed, optimizer=adam, clip=1.0)
        job.train(range(3))
        with logged() as lines:
            job.train(range(3, 9), poison=poison if ranks.rank == 3 else 1.0)
        job.train(range(9, 20))
        assert job.weights().isfinite().all()
        shared_weights(job)
        assert_one_model(job)
        assert (job.stats()["steps"], job.stats()["skipped_steps"]) == (
            20,
            6 * (ranks.rank // 2 == 1),
        )
        assert sum("is not finite in step 4" in line for line in lines) == (ranks.rank == 2)


def a_run_resumes_bit_for_bit_with_messages_under_way(kind, ranks, **options):
    for steps in 8, 9:
        job, resumed = (start(kind, ranks, SPEC, optimizer=adam, **options) for _ in range(2))
        job.train(range(steps))
        job.save(folder := ranks.folder / f"local-{kind}-{steps}-{len(options)}")
        assert any(key.endswith("notes") for key in job.state()["summaries"]) or steps == 9
        resumed.load(folder)
        for each in job, resumed:
            each.train(range(steps, 19))
        assert_same(shared_weights(resumed), shared_weights(job))
        assert_same(resumed.state() | {"stats": 0}, job.state() | {"stats": 0})


def other_nodes_take_over_what_was_not_sent(kind, ranks):
    """3 nodes become 2, which have no server."""
    spec = "local_steps:bucket_size=150,decay=1,outer_rate=1"
    plain = partial(sgd, lr=0.1, momentum=0)
    job = start(kind, ranks, spec, model=Streamed, optimizer=plain)
    first = job.weights()
    job.train(range(9))
    job.save(folder := ranks.folder / f"local-resized-{kind}")
    resumed = start(kind, ranks, spec, 3, model=Streamed, optimizer=plain)
    resumed.load(folder)
    resumed.train(range(9, 16))
    given = (flat(Streamed().gradients(r, step)) for r in range(6) for step in range(16))
    assert not resumed.state()["served_state"]
    moved = first - shared_weights(resumed) + owed(resumed)
    torch.testing.assert_close(moved, 0.1 * sum(given) / 6, rtol=0, atol=1e-4)


def no_step_waits_for_another_node(kind, ranks, **options):
    """Only the messages that take a turn cross the link, and those are waited for later."""
    job = start(kind, ranks, "local_steps:period=8,ramp=0", optimizer=adam, clip=1.0, **options)
    job.train(range(9))
    mark = len(journal.CALLS)
    groups = sys.modules.get("deepspeed.utils.groups")  # It remembers earlier cases' experts.
    with mock.patch.dict(getattr(groups, "_EXPERT_PARALLEL_GROUP", {}), clear=True):
        job.train(range(9, 15))
    crossing = [c for c in journal.CALLS[mark:] if len({rank // 2 for rank in c.members}) > 1]
    assert not crossing, crossing
    assert len(journal.CALLS) > mark


class Partly(Real):
    """The first node never takes its branch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, rank, step):
        self.seen += rank
        return self.loss(rank, step, branch=rank >= 2)


def what_one_node_never_uses_takes_the_others_updates(kind, ranks):
    options = {"find_unused_parameters": True} if kind == "ddp" else {}
    job = start(kind, ranks, SPEC, model=Partly, optimizer=adam, **options)
    before = job.weights()
    with logged() as lines:
        job.train(range(20))
    assert (shared_weights(job) != before).float().mean() > 0.9
    assert_one_model(job)
    assert [line[:8] for line in lines] == ["step 20:"] * (ranks.rank == 0)  # Its health.


def ddp_keeps_its_own_collectives_in_the_node(kind, ranks):
    no_step_waits_for_another_node(kind, ranks, model=Partly, find_unused_parameters=True)
    job = start(kind, ranks, SPEC, model=Partly, optimizer=adam, find_unused_parameters=True)
    job.train(range(3))
    assert isinstance(copy.deepcopy(job.front), nn.parallel.DistributedDataParallel)
    job.hook.remove()
    job.train(range(3, 5))
    assert_one_model(job)
    assert [int(x) for x in ranks.gather(job.model.seen.view(1))] == [*range(ranks.size)]


def a_layer_that_is_frozen_stays_where_it_is(kind, ranks):
    """In the ramp, a message lands in every other step."""
    options = {"find_unused_parameters": True} if kind == "ddp" else {}
    for steps in 4, 5:
        job = start(kind, ranks, "local_steps", optimizer=adam, **options)
        job.train(range(steps))
        layer, other = model_of(job).branch.requires_grad_(False), model_of(job).head
        before = flat(layer.parameters()), flat(other.parameters())
        job.train(range(steps, 12))
        assert_same(flat(layer.parameters()), before[0])
        assert not flat(other.parameters()).equal(before[1])


def it_takes_its_nodes_from_the_launcher(kind, ranks):
    with launched_on(ranks, 2, 2):
        job = start(kind, ranks, "local_steps", None, optimizer=adam)
    job.train(range(2))
    assert job.state()["node_size"] == 2


def nodes_that_began_with_other_weights_are_averaged(kind, ranks):
    job = start(kind, ranks, SPEC, optimizer=adam)
    for p in job.model.parameters():
        getattr(p, "_local_tensor", p).data.add_(0.01 * (ranks.rank // 2))
    with logged() as lines:
        job.train(range(14))
    shared_weights(job)
    assert_one_model(job)
    assert sum("shared weights differed" in line for line in lines) == (ranks.rank == 0)


def a_damaged_message_raises_everywhere(kind, ranks):
    check = kernels.check_picks

    def damaged(messages, *args):
        messages[-9:] ^= 4 * (ranks.rank == 1)
        return check(messages, *args)

    job = start(kind, ranks, "local_steps:ramp=0", model=Streamed)
    job.train(range(7))
    with mock.patch.object(kernels, "check_picks", damaged):
        job.train([7, 8])
    with pytest.raises(MessageError, match="damaged message"):
        job.train(range(9, 16))
    assert len({int(x) for x in ranks.gather(torch.tensor([job.stats()["steps"]]))}) == 1


_EVERYWHERE = [
    each_shard_follows_the_method,
    the_ranks_of_a_node_train_one_model_ahead_of_the_shared_one,
    one_rank_alone_sees_the_shared_weights,
    a_nan_in_one_node_reaches_no_weight,
    a_run_resumes_bit_for_bit_with_messages_under_way,
    other_nodes_take_over_what_was_not_sent,
    no_step_waits_for_another_node,
    it_takes_its_nodes_from_the_launcher,
    a_damaged_message_raises_everywhere,
]
_ONLY = {
    what_one_node_never_uses_takes_the_others_updates: ["ddp", "fsdp"],
    a_pass_without_backward_leaves_no_own_weights_to_evaluate: ["fsdp"],
    a_layer_that_is_frozen_stays_where_it_is: ["ddp", "zero0"],
    ddp_keeps_its_own_collectives_in_the_node: ["ddp"],
    nodes_that_began_with_other_weights_are_averaged: ["ddp", "fsdp", "horovod"],
}
_KINDS = {
    "ddp": ["ddp", "fsdp"],
    "horovod": ["horovod"],
    "deepspeed": [f"zero{i}" for i in range(4)],
}
_IN_16_BITS = _EVERYWHERE[1:3] + _EVERYWHERE[4:5] + _EVERYWHERE[6:7]
_ON_SIX = each_shard_follows_the_method, other_nodes_take_over_what_was_not_sent

CASES, PLAN = {}, []
for engine, kinds in _KINDS.items():
    for kind in kinds:
        cases = _EVERYWHERE + [case for case in _ONLY if kind in _ONLY[case]]
        variants = [(case, "", {}) for case in cases]
        if engine == "deepspeed":
            variants += [(case, ", bf16", {"dtype": "bf16"}) for case in _IN_16_BITS]
            variants += [(no_step_waits_for_another_node, ", fp16", {"dtype": "fp16"})]
        for case, label, options in variants:
            if kind == "horovod" and case is no_step_waits_for_another_node:
                continue  # Its ranks negotiate every collective over the link.
            CASES[name := f"{case.__name__}[{kind}{label}]"] = partial(case, kind, **options)
            PLAN.append((engine, 6 if case in _ON_SIX else 4, name))
