"""On a GPU, `auto` queues its step before the host knows that the gradients are finite."""

import copy
import itertools

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad.kernels import readback
from tests.engines import start
from tests.models import Stream, adam, assert_same, flat, train

SPECS = ["auto:bucket_size=200", "drift:lead=0,two_way=false,exclude=p4", "auto:node_size=2"]
SPECS += ["adam_residual:two_way=true,exclude=p4", "drift:lead=0,blocks=true,two_way=true"]


def skip(wrapped, model):
    """As GradScaler does."""


def step_idly(wrapped, model):
    """As GradScaler does with a fused optimizer."""
    wrapped.optimizer.grad_scale, wrapped.optimizer.found_inf = None, torch.ones(())
    wrapped.optimizer.step()
    del wrapped.optimizer.grad_scale, wrapped.optimizer.found_inf


def step_and_roll_back(wrapped, model):
    saved = copy.deepcopy((model.state_dict(), wrapped.optimizer.state_dict()))
    wrapped.optimizer.step()
    assert flat(model.parameters()).isnan().all()
    model.load_state_dict(saved[0])
    wrapped.optimizer.load_state_dict(saved[1])


def look(wrapped, model):
    assert wrapped.stats()["skipped_steps"] == wrapped.state_dict()["stats"]["steps"] // 10 + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("habit", [skip, step_idly, step_and_roll_back, look])
@pytest.mark.parametrize("spec", SPECS)
def test_a_step_that_was_not_finite_ends_as_if_the_host_had_waited(spec, habit, dtype, monkeypatch):
    def rank(transport):
        model, wrapped = start(spec, transport, lambda m: adam(m, fused=True), Stream().to(dtype))
        for steps in range(3), range(3, 10):  # The second falls where gains are measured.
            train(wrapped, model, transport.rank, steps)
            wrapped.optimizer.zero_grad()
            gradients = model.gradients(transport.rank, 0)
            gradients[4][7] = torch.inf if transport.rank == 1 else 0
            model.backward(gradients)
            wrapped.synchronize()
            assert flat(p.grad for p in model.parameters()).isnan().all()
            habit(wrapped, model)
        train(wrapped, model, transport.rank, range(10, 13))
        state, stats = wrapped.state_dict(), wrapped.stats()
        del state["stats"]  # Messages that mean nothing are sent all the same.
        return state | {"weights": flat(model.parameters())}, stats["steps"], stats["skipped_steps"]

    waited = run_ranks(4 if "node_size" in spec else 2, rank)
    monkeypatch.setattr(readback, "runs_ahead", lambda _: True)
    for (found, *counts), (wanted, *_) in zip(run_ranks(len(waited), rank), waited, strict=True):
        assert_same(found, wanted)
        assert counts == [13, 2]


class Searching(torch.optim.SGD):
    """It calls its closure twice, as a line search might."""

    def step(self, closure=None):
        for _ in range(2 if closure else 0):
            closure()
        if flat(p.grad for p in self.param_groups[0]["params"]).isfinite().all():
            super().step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spoiled", [{0}, {1}, {2}, {0, 1}, {1, 2}], ids=str)
def test_so_does_one_among_the_reductions_of_a_step_with_a_closure(spoiled, dtype, monkeypatch):
    def rank(transport):
        optimizer, calls = lambda m: Searching(m.parameters(), 0.01), itertools.count()
        model, wrapped = start("drift:lead=0", transport, optimizer, Stream().to(dtype))

        def closure():
            wrapped.optimizer.zero_grad()
            gradients = model.gradients(transport.rank, call := next(calls))
            gradients[4][7] = torch.inf if transport.rank == 1 and call in spoiled else 0
            model.backward(gradients)
            wrapped.synchronize()

        train(wrapped, model, transport.rank, range(3))
        closure()
        wrapped.optimizer.step(closure)
        train(wrapped, model, transport.rank, range(4, 6))
        return {"weights": flat(model.parameters()), "steps": wrapped.stats()["steps"]}

    waited = run_ranks(2, rank)
    monkeypatch.setattr(readback, "runs_ahead", lambda _: True)
    for found, wanted in zip(run_ranks(2, rank), waited, strict=True):
        assert_same(found, wanted)


def test_weights_that_have_parted_are_still_averaged(monkeypatch):
    monkeypatch.setattr(readback, "runs_ahead", lambda _: True)

    def rank(transport):
        model, wrapped = start("drift:lead=0", transport, adam)
        train(wrapped, model, transport.rank, range(6))
        model.p4.data += transport.rank
        train(wrapped, model, transport.rank, range(6, 60))
        return flat(model.parameters())

    assert_same(*run_ranks(2, rank))
