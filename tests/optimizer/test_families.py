"""Telling optimizers apart, and what follows from that."""

import os

import muon
import pytest
import torch
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import optim

from benchmarks.in_process import run_ranks
from slimgrad.comm.nodes import launched_host
from slimgrad.layout.buckets import Parameter
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.families import Family, family_of
from slimgrad.optimizer.gain import measure_gains


def matrix():
    return [torch.nn.Parameter(torch.ones(2, 3))]


def subclass(name, parent, steps=False):
    step = {"step": lambda self, closure=None: None} if steps else {}
    return type(name, (parent,), step)


def foreign(name):
    """A library's class, whose step is its base's, as in bitsandbytes and torchao."""
    return subclass(name, subclass("Base", optim.Optimizer, True))(matrix(), {})


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        (Family.SGD, [optim.SGD]),
        (Family.ADAPTIVE, [optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax]),
        (Family.ADAPTIVE, [optim.Adafactor]),
        (Family.SCALING, [optim.RMSprop, optim.Adagrad, optim.Adadelta]),
        (Family.SIGN, [Lion]),
        (Family.MUON, [optim.Muon, muon.Muon, muon.SingleDeviceMuon]),
        (Family.ANCHORED, [AdamWScheduleFree, Prodigy]),
        (Family.UNKNOWN, [optim.ASGD, optim.Rprop]),
    ],
)
def test_a_subclass_is_of_its_parents_family_unless_it_steps_by_itself(family, kinds):
    for kind in kinds:
        plain, own = subclass("Mine", kind), subclass("Mine", kind, steps=True)
        for parent, expected in (plain, family), (kind, family), (own, Family.UNKNOWN):
            horovods = subclass(parent.__name__, parent, steps=True)
            assert family_of(parent(matrix())) is family_of(horovods(matrix())) is expected


def test_other_libraries_optimizers_are_known_by_name():
    known = "FusedAdam DeepSpeedCPUAdam FusedLamb PagedAdamW8bit AdamWFp8 _AdamW"
    for name in [*known.split(), "Adafactor", "RAdamLegacy"]:
        assert family_of(foreign(name)) is Family.ADAPTIVE, name
    for name in "DeepSpeedCPULion", "Lion32bit", "PagedLion8bit":
        assert family_of(foreign(name)) is Family.SIGN, name
    for name in "Muon", "MuonWithAuxAdam", "SingleDeviceMuonWithAuxAdam", "MuonAdamW":
        assert family_of(foreign(name)) is Family.MUON, name
    for name in "MuonClip", "DAdaptAdam", "OnebitAdam", "ZeroOneAdam", "Lookahead", "MADGRAD":
        assert family_of(foreign(name)) is Family.UNKNOWN, name
    assert family_of(foreign("ZeroRedundancyOptimizer")) is Family.SHARDED
    assert family_of(subclass("Mine", optim.LBFGS, True)(matrix())) is Family.SEARCHING


def test_an_optimizer_that_communicates_or_keeps_master_weights_is_unknown():
    apex = foreign("FusedAdam")
    apex.master_weights = True
    assert family_of(apex) is Family.UNKNOWN


def _share():
    return int(os.environ["RANK"])


@pytest.mark.parametrize(
    "step",
    [
        lambda self: self.rank,
        lambda self: self._world_size,
        lambda self: [group["dp_group"] for group in self.param_groups],
        lambda self: _share(),
        lambda self: self.deal(),
        lambda self: launched_host(),  # It is from another module.
    ],
)
def test_a_muon_that_remembers_its_rank_is_unknown(step):
    kind = type("Muon", (optim.Optimizer,), {"step": step, "deal": lambda self: self.process_group})
    for each in kind, subclass("Muon", kind):
        assert family_of(each(matrix(), {})) is Family.UNKNOWN


def test_so_is_one_that_holds_a_group_or_asks_for_its_rank_only_once():
    class Muon(optim.Optimizer):
        def __init__(self, *args):
            super().__init__(*args)
            self.buffers = torch.distributed.is_initialized() and torch.distributed.get_world_size()

        def step(self):
            pass

    holding = foreign("Muon")
    holding.peers = torch.distributed.ProcessGroup(0, 1)
    assert family_of(holding) is family_of(Muon(matrix(), {})) is Family.UNKNOWN


@pytest.mark.parametrize(
    "kind",
    [optim.Adam, optim.Adafactor, optim.Adagrad, lambda p: Lion(p, 0.1, (0.9, 0.99)), optim.SGD],
)
def test_the_gain_follows_each_ranks_gradient_unless_the_step_does(kind):
    def rank(transport):
        (weights,) = matrix()
        optimizer = kind([weights])
        weights.grad = torch.full_like(weights, (1, 7)[transport.rank])
        optimizer.step()
        gains = measure_gains(Optimizers(optimizer), transport, [Parameter("w", weights)])
        return gains()().get("w", 1)

    assert run_ranks(2, rank) == pytest.approx([1, 1] if kind is optim.SGD else [0.2, 1.4])
