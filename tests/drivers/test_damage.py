"""A message is damaged on its way to one rank, and all ranks raise."""

import logging

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad.drivers import batching
from slimgrad.errors import MessageError
from slimgrad.kernels import readback
from tests.engines import start
from tests.models import adam, assert_same, flat, sgd, train

BEFORE_THE_OPTIMIZER = [
    ("topk", "share"),
    ("topk:two_way=true", "up"),
    ("topk:two_way=true", "down"),
    ("topk:node_size=2", "share"),
    ("threshold", "share"),
    ("liec", "up"),
    ("liec", "down"),
    ("liec:codec=topk", "down"),
    ("momentum_delta", "share"),
    ("momentum_delta:predictor=estk", "share"),
    ("signsgd", "up"),
    ("co3", "share"),
]
AFTER_IT = [("auto", "up"), ("auto", "down"), ("drift", "share"), ("cser", "share")]


def damage(transport, stage):
    """Flip a bit in the last message of the second bucket that rank 1 receives."""

    def flipped(message):
        message = message.clone()
        message[-9] ^= 4
        return message

    def spoiling(stock):
        def start(name, *args):
            wait = stock(name, *args)
            if not (name.endswith(f"1.{stage}") and transport.rank == 1):
                return wait
            return lambda: (
                [*got[:-1], flipped(got[-1])] if isinstance(got := wait(), list) else flipped(got)
            )

        return start

    for name in "all_gather", "all_gather_ragged", "all_to_all":
        setattr(transport, name, spoiling(getattr(transport, name)))


def begin(spec, transport, optimizer):
    model, wrapped = start(
        f"{spec}{',' if ':' in spec else ':'}bucket_size=200", transport, optimizer
    )
    train(wrapped, model, transport.rank, range(2))
    return model, wrapped


@pytest.mark.parametrize(("spec", "stage"), BEFORE_THE_OPTIMIZER)
def test_under_a_gradient_method_nothing_has_changed(spec, stage):
    def rank(transport):
        model, wrapped = begin(spec, transport, sgd)
        before, weights = wrapped.state_dict(), flat(model.parameters())
        damage(transport, stage)
        with pytest.raises(MessageError, match="damaged message"):
            train(wrapped, model, transport.rank, [2])
        after = wrapped.state_dict()
        assert after.pop("stats")["steps"] == before.pop("stats")["steps"]
        assert_same(after, before)
        assert_same(flat(model.parameters()), weights)

    run_ranks(4 if "node_size" in spec else 3, rank)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("then", ["step", "save", "remove"])
@pytest.mark.parametrize(("spec", "stage"), AFTER_IT)
def test_under_an_update_method_the_next_thing_that_ranks_do_together_raises(
    spec, stage, then, ahead, monkeypatch, tmp_path
):
    monkeypatch.setattr(readback, "runs_ahead", lambda _: ahead)
    monkeypatch.setattr(batching, "_BUCKETS", 2)  # So that there is a second batch.

    def rank(transport):
        model, wrapped = begin(spec, transport, adam)
        before = flat(model.parameters())
        damage(transport, stage)
        train(wrapped, model, transport.rank, [2])
        assert (flat(model.parameters()) - before).abs().max() < 0.5
        weights = flat(model.parameters())
        actions = {
            "step": lambda: train(wrapped, model, transport.rank, [3]),
            "save": lambda: wrapped.save(tmp_path / "state.pt"),
            "remove": wrapped.remove,
        }
        with pytest.raises(MessageError, match="damaged message"):
            actions[then]()
        assert flat(model.parameters()).isfinite().all()
        wrapped.synchronizer.step.close()  # Or damage in a further step is logged at exit.
        return weights

    first, second, _ = run_ranks(3, rank)
    assert not list(tmp_path.iterdir())
    if stage == "up":  # All ranks hear the same from a server, whatever it has left out.
        assert torch.equal(first, second)


def test_damage_in_the_last_step_is_logged(caplog):
    def rank(transport):
        model, wrapped = begin("auto", transport, adam)
        damage(transport, "down")
        train(wrapped, model, transport.rank, [2])
        wrapped.synchronizer.step.close()

    run_ranks(3, rank)
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "damaged message" in record.getMessage()
