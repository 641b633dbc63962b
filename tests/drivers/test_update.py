"""Steps that are cut short, repeated or looked into, under methods that exchange updates."""

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad.errors import MessageError
from tests.engines import start
from tests.models import adam, assert_same, flat, train

SPECS = ["drift:lead=0,bucket_size=200", "drift:bucket_size=200"]


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("then", ["train", "remove"])
def test_ranks_stay_together_after_the_optimizer_has_raised(then, spec):
    def rank(transport):
        model, wrapped = start(spec, transport, adam)
        train(wrapped, model, transport.rank, range(3))
        before = flat(model.eval().parameters())
        with wrapped.optimizer.register_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            train(wrapped, model, transport.rank, [3])
        with pytest.raises(RuntimeError, match=r"while optimizer\.step\(\) is running"):
            wrapped.state_dict()
        if then == "train":
            train(wrapped, model, transport.rank, [4])
        wrapped.remove()
        assert wrapped.optimizer.param_groups[0]["betas"] == (0.9, 0.999)
        assert torch.equal(flat(model.parameters()), before) == (then == "remove")
        return flat(model.parameters())

    assert_same(*run_ranks(2, rank))


@pytest.mark.parametrize("spec", SPECS)
def test_reading_the_model_inside_the_optimizers_step_changes_nothing(spec):
    def rank(transport):
        results = []
        for looks in (False, True):
            model, wrapped = start(spec, transport, adam)

            def look(*_, own=model):
                own.eval().state_dict()

            if looks:
                wrapped.optimizer.register_step_pre_hook(look)
            train(wrapped, model, transport.rank, range(3))
            results.append(flat(model.parameters()))
        assert_same(*results)

    run_ranks(2, rank)


def test_a_corrupt_message_leaves_the_shared_weights_in_the_parameters():
    def rank(transport):
        model, wrapped = start(SPECS[0], transport, adam)
        train(wrapped, model, transport.rank, range(2))
        before, send = flat(model.parameters()), transport.all_to_all
        transport.all_to_all = lambda name, m, *sizes: send(name, m + 1, *sizes)
        with pytest.raises(MessageError):
            train(wrapped, model, transport.rank, [2])
        assert_same(flat(model.parameters()), before)

    run_ranks(2, rank)


@pytest.mark.parametrize("spec", SPECS)
def test_a_second_step_on_the_same_gradients_is_exchanged_too(spec):
    def rank(transport):
        model, wrapped = start(spec, transport, adam)
        train(wrapped, model, transport.rank, range(2))
        wrapped.optimizer.step()
        return flat(model.eval().parameters())

    assert_same(*run_ranks(2, rank))


def test_an_optimizer_that_moves_the_weights_before_its_closure_keeps_ranks_together():
    """As sharpness-aware minimization does."""

    class Perturbing(torch.optim.Adam):
        def step(self, closure):
            moves = {p: 0.1 * p.grad for p in self.param_groups[0]["params"]}
            for p, move in moves.items():
                p.data += move
            closure()
            for p, move in moves.items():
                p.data -= move
            super().step()

    def rank(transport):
        model, wrapped = start("auto", transport, lambda m: Perturbing(m.parameters()))

        def closure():
            model.zero_grad()
            model.backward(model.gradients(transport.rank, 0))
            wrapped.synchronize()

        for _ in range(3):
            closure()
            wrapped.optimizer.step(closure)
        return flat(model.parameters())

    assert_same(*run_ranks(2, rank))
