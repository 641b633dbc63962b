"""Merging buckets, and passing picks on inside a node, save work and change no result."""

import logging
from collections import Counter
from dataclasses import replace

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad.comm.subset import Subset
from slimgrad.kernels import readback
from slimgrad.layout.scratch import Scratch
from slimgrad.methods.adam_residual import AdamResidual
from tests.engines import start
from tests.models import Stream, adam, assert_same, flat, sgd, train

SHAPES = (40, 70), (1,), (), (0, 3), (531,), (7, 5, 3, 3), (9, 100), (2, 300)
SPEC = "auto:bucket_size=500,ramp=3"


def in_bf16():
    return Stream(SHAPES).bfloat16()


def mixed():
    """Kernels take the first in place, and the other two only through scratch."""
    model = Stream(SHAPES)
    model.p0.data, model.p6.data = model.p0.data.bfloat16(), model.p6.data.double()
    return model.to(memory_format=torch.channels_last)


def two_adams(model):
    parameters = list(model.parameters())
    return [torch.optim.AdamW(parameters[:5], 0.01), torch.optim.Adam(parameters[5:], 0.02)]


def run(spec, ranks, make_model, optimizer=adam):
    """Return each rank's weights and state, and count rank 0's messages between nodes."""
    sent = Counter()

    def rank(transport):
        for kind in "all_gather", "all_to_all":
            setattr(transport, kind, counting(getattr(transport, kind), transport.rank == 0))
        model, wrapped = start(spec, transport, optimizer, make_model())
        for step in range(4):
            model.zero_grad()
            model.backward(model.gradients(transport.rank, step))
            wrapped.step()
        state = wrapped.state_dict()
        members = wrapped.synchronizer.optimizers.members
        states = (each for member in members for each in member.state.values())
        moments = flat(tensor for each in states for tensor in each.values())
        return {"w": flat(model.parameters()), "m": moments, "served": state["served_state"]}

    def counting(stock, counts):
        def call(name, *args):
            sent[name.split(".")[-1] if "update" in name else "join" * ("join" in name)] += counts
            return stock(name, *args)

        return call

    return dict(enumerate(run_ranks(ranks, rank))), sent


@pytest.mark.parametrize(
    ("keys", "ranks", "model", "optimizer"),
    [
        ("", 2, in_bf16, adam),
        ("", 3, mixed, two_adams),
        (",node_size=2", 4, lambda: Stream(SHAPES), two_adams),
        (",node_size=2", 6, in_bf16, adam),
        (",node_size=3,exclude=p4", 6, mixed, adam),
    ],
)
def test_results_are_those_of_single_buckets_and_a_dense_join(
    keys, ranks, model, optimizer, monkeypatch
):
    monkeypatch.setattr(readback, "runs_ahead", lambda _: True)
    found, sent = run(SPEC + keys, ranks, model, optimizer)
    monkeypatch.setattr(AdamResidual, "traits", replace(AdamResidual.traits, only_picks=False))
    expected, plain = run(SPEC + keys, ranks, model, optimizer)
    assert_same(found, expected)
    assert all(torch.equal(each["w"], found[0]["w"]) for each in found.values())
    assert not torch.equal(found[0]["w"], flat(model().parameters()))
    assert 0 < sent["share"] + sent["up"] < plain["share"] + plain["up"]
    assert (bool(sent["relay"]), bool(plain["join"])) == (bool(keys),) * 2
    assert bool(sent["join"]) == (bool(keys) and model is mixed)


def test_weights_in_bf16_take_no_scratch_and_those_in_fp16_no_more_than_a_bucket(monkeypatch):
    taken, stock = [], Scratch.take
    monkeypatch.setattr(readback, "runs_ahead", lambda _: True)
    monkeypatch.setattr(Scratch, "take", lambda *args: taken.append(args[1]) or stock(*args))
    run("auto:bucket_size=500,node_size=2", 4, in_bf16)
    assert not taken
    run("auto:bucket_size=500,node_size=2", 4, lambda: Stream([(400, 30)]).half())
    assert sorted(set(taken)) == [500, 6000]  # The summary has buckets of its own.


@pytest.mark.parametrize(("spec", "optimizer"), [("auto", adam), ("topk", sgd)])
def test_a_node_gathers_equal_sizes_though_its_shards_differ(spec, optimizer, monkeypatch):
    gathers, stock = [], Subset.all_gather

    def all_gather(self, name, message, sizes):
        gathers.extend([sizes] * ("join" in name or "relay" in name) * ("total" not in name))
        return stock(self, name, message, sizes)

    monkeypatch.setattr(Subset, "all_gather", all_gather)
    found, _ = run(f"{spec}:node_size=3", 6, lambda: Stream([(4, 5000), (1,)]), optimizer)
    assert all(torch.equal(each["w"], found[0]["w"]) for each in found.values())
    assert {len(set(sizes)) for sizes in gathers} == {1}


def test_weights_that_part_inside_every_node_alike_are_averaged(caplog):
    def rank(transport):
        model, wrapped = start("auto:node_size=2", transport, adam)
        train(wrapped, model, transport.rank, range(2))
        model.p0.data.add_(transport.rank % 2)
        train(wrapped, model, transport.rank, range(2, 5))
        return flat(model.parameters())

    with caplog.at_level(logging.WARNING):
        first, *others = run_ranks(4, rank)
    assert all(torch.equal(first, other) for other in others)
    assert "weights differed, and were averaged" in caplog.text
