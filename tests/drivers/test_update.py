"""Steps that are cut short, repeated or looked into, under methods that exchange updates."""

import pytest
import torch

from benchmarks.in_process import run_ranks
from tests.engines import start
from tests.models import adam, assert_same, flat, train

SPECS = ["drift:lead=0,bucket_size=200", "drift:bucket_size=200"]


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("scheduled", [False, True])
def test_an_interrupted_step_leaves_the_shared_weights_and_the_scripts_momentum(scheduled, spec):
    def rank(transport):
        model, wrapped = start(spec, transport, adam)
        if scheduled:
            torch.optim.lr_scheduler.StepLR(wrapped.optimizer, 5)
        train(wrapped, model, transport.rank, range(3))
        before = flat(model.eval().parameters())
        with wrapped.optimizer.register_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            train(wrapped, model, transport.rank, [3])
        assert_same(flat(model.parameters()), before)
        assert wrapped.optimizer.param_groups[0]["betas"] == (0.9, 0.999)
        wrapped.load_state_dict(wrapped.state_dict())
        train(wrapped, model, transport.rank, [4])
        return flat(model.eval().parameters())

    assert_same(*run_ranks(2, rank))


def test_state_cannot_be_saved_inside_the_optimizers_step():
    def rank(transport):
        model, wrapped = start("auto", transport, adam)
        wrapped.optimizer.register_step_pre_hook(lambda *_: wrapped.state_dict())
        with pytest.raises(RuntimeError, match=r"while optimizer\.step\(\) is running"):
            train(wrapped, model, transport.rank, [0])

    run_ranks(2, rank)


def test_a_hook_that_the_script_registered_first_finds_the_new_weights():
    def rank(transport):
        def masked(model):
            optimizer = adam(model)
            optimizer.register_step_post_hook(lambda *_: model.p0.data.tril_())
            return optimizer

        model, wrapped = start("auto", transport, masked)
        train(wrapped, model, transport.rank, range(5))
        assert not model.p0.triu(1).any()

    run_ranks(2, rank)


def test_what_a_subclass_does_after_the_inner_step_is_exchanged_too():
    class Twice(torch.optim.Adam):
        def step(self):
            super().step()
            for p in self.param_groups[0]["params"]:
                p.data -= 0.01 * p.grad

    def rank(transport):
        torch.optim.Adam([torch.zeros(1)])  # Only now does the inner step run hooks.
        model, wrapped = start("auto", transport, lambda m: Twice(m.parameters()))
        train(wrapped, model, transport.rank, range(3))
        return flat(model.parameters())

    assert_same(*run_ranks(2, rank))


@pytest.mark.parametrize("between", ["load", "drop"])
def test_gradients_stay_local_until_they_are_used(between):
    def rank(transport):
        model, wrapped = start("auto", transport, adam)
        model.backward(model.gradients(transport.rank, 0))
        wrapped.synchronize()
        if between == "load":
            wrapped.load_state_dict(wrapped.state_dict())
        else:
            wrapped.synchronizer.step.end()
        wrapped.optimizer.step()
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


def test_ranks_stay_together_when_one_loads_a_checkpoint_for_all():
    def rank(transport):
        model, wrapped = start("momentum_delta", transport)
        train(wrapped, model, transport.rank, range(5))
        model.p0.data += 1
        if transport.rank == 0:
            wrapped.optimizer.load_state_dict(wrapped.optimizer.state_dict())
        train(wrapped, model, transport.rank, range(5, 8))
        return flat(model.parameters())

    assert_same(*run_ranks(2, rank))
