"""Local steps in nodes whose ranks each hold the whole model."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from slimgrad.drivers.node_copies import NodeCopies
from tests.comm.strict import run_strictly
from tests.engines import start
from tests.models import assert_same, flat, train


def in_two_groups(model):
    first, *others = model.parameters()
    optimizer = torch.optim.AdamW([{"params": others}, {"params": [first]}], lr=0.01)
    model.groups = optimizer.param_groups
    return optimizer


def evaluates_alone(model, rank, _):
    if rank == 1:
        model.eval().train()


def edits_another_ranks_shard(model, rank, _):
    model.p0.data[-1] += rank == 0


def freezes(model, _, __):
    model.groups[1]["lr"] = 0


def goes_back(model, _, earlier):
    for p, old in zip(model.parameters(), earlier, strict=True):
        p.data.copy_(old)


def weights_by_step(ranks, spec, disturb, context):
    def body(transport):
        (model, wrapped), found = start(spec, transport, in_two_groups), []
        for step in range(30):
            if step == 9:
                earlier = copy.deepcopy([*model.parameters()])
            if step == 14 and disturb:
                disturb(model, transport.rank, earlier)
            train(wrapped, model, transport.rank, [step])
            found.append(flat(model.parameters()))
        found.append(flat(model.eval().parameters()))
        return torch.stack(found), transport.started

    with context:
        return zip(*run_strictly(ranks, body), strict=True)


@pytest.mark.parametrize(
    "disturb", [None, evaluates_alone, edits_another_ranks_shard, freezes, goes_back]
)
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [(4, "node_size=2"), (6, "node_size=3,exclude=p5"), (6, "node_size=2,bucket_size=70")],
)
def test_passing_messages_on_gives_the_bits_that_joining_the_shards_does(ranks, keys, disturb):
    spec = f"local_steps:ramp=4,{keys}"
    relayed, names = weights_by_step(ranks, spec, disturb, nullcontext())
    only_joins = mock.patch.object(NodeCopies, "wholes", return_value={})
    joined, other_names = weights_by_step(ranks, spec, disturb, only_joins)
    assert "inside.landing.relay" in names[0]
    assert "inside.landing.relay" not in other_names[0]
    assert_same(torch.stack(relayed), torch.stack(joined))


def test_under_sgd_no_dense_weights_travel_in_a_node_after_the_first_period():
    def body(transport):
        model, wrapped = start("local_steps:ramp=0,node_size=2,bucket_size=100", transport)
        train(wrapped, model, transport.rank, range(6))
        before = len(transport.started)
        train(wrapped, model, transport.rank, range(6, 20))
        return transport.started[:before], transport.started[before:]

    for first, later in run_strictly(4, body):
        assert "inside.join.0" in first
        assert "inside.join.0" not in later
