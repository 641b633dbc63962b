"""Drift with no lead, over ranks in one process."""

import copy
from functools import partial

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad import ConfigError, parse_spec
from slimgrad.diagnostics.meter import ring_bytes
from slimgrad.plan.timing import Echo, Rank
from tests.contract.test_contract import held_back
from tests.engines import start
from tests.models import Stream, adam, assert_same, flat, seeded, sgd, train

PLAIN = "drift:lead=0,outer_rate=measured"
SUMMARY = 4 * (1024 + 4 + 8)  # Bytes: the sketch, squares and flags, and a checksum's digits.


def gains_of(wrapped):
    return {key: x for key, x in wrapped.state_dict()["scalars"].items() if "gain." in key}


def test_the_lead_sets_the_other_defaults():
    def keys(text):
        spec = parse_spec(text)
        return spec.density, spec.decay, spec.momentum, spec.two_way, spec.values

    assert keys("drift") == keys("drift:lead=1") == (0.017, 1, 0.5, False, "sign")
    assert keys("drift:lead=0") == keys("drift:lead=-0") == (0.04, 0.95, 0, True, "sign")
    assert keys("drift:lead=0,two_way=no,decay=0,momentum=keep") == (0.04, 0, "keep", False, "sign")
    with pytest.raises(ConfigError, match=r"from 0\.05 to 1, or 0"):
        parse_spec("drift:lead=0.01")


@pytest.mark.parametrize("ranks", [2, 4, 8, 16, 64])
def test_it_sends_a_hundredth_of_the_bytes_on_any_number_of_ranks(ranks):
    rank = Rank(PLAIN, Echo(ranks), [2**22], optimizer="adamw")
    for step in range(10):
        rank.step(torch.ones(2**22) * step)
    stats = rank.synchronizer.stats()
    summaries = 10 * ring_bytes(SUMMARY, ranks)  # They do not grow with the model.
    assert stats["dense_bytes"] > 100 * (stats["bytes_sent"] - summaries)
    assert rank.synchronizer.state_bytes() == 4 * 2**22 * (1 + 1 / ranks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("more", ["two_way=true", "two_way=false", "exclude=p0"])
def test_narrow_weights_lose_no_step_that_their_optimizer_took(more, dtype):
    """A third of a step is no 16-bit number, so the shared update is rounded all the time."""

    def rank(transport):
        model, spec = Stream().to(dtype), f"drift:lead=0,decay=1,density=0.2,{more}"
        _, wrapped = start(spec, transport, lambda m: sgd(m, lr=0.02, momentum=0), model)
        initial, seen = flat(model.parameters()), []

        def look(*_):
            seen.append(flat(model.parameters()))

        wrapped.optimizer.register_step_pre_hook(look)
        hook = wrapped.optimizer.register_step_post_hook(look)
        wrapped.optimizer._optimizer_step_post_hooks.move_to_end(hook.id, last=False)
        train(wrapped, model, transport.rank, range(30))
        taken = sum(before - after for before, after in zip(seen[::2], seen[1::2], strict=True))
        return initial - flat(model.parameters()), held_back(model, wrapped.state_dict()), taken

    applied, held, taken = zip(*run_ranks(3, rank), strict=True)
    assert_same(applied[0], applied[2])
    # One rounding of a weight in bf16 may lose 0.008.
    torch.testing.assert_close(applied[0] + sum(held), sum(taken) / 3, rtol=0, atol=2e-4)


def test_gains_are_saved_and_start_afresh_on_other_ranks(tmp_path):
    def first(transport):
        model, wrapped = start(PLAIN, transport, adam)
        model.backward([(1 + 6 * transport.rank) * torch.ones_like(p) for p in model.parameters()])
        wrapped.step()
        wrapped.save(tmp_path / "state.pt")

    def second(transport):
        _, wrapped = start(PLAIN, transport, adam)
        wrapped.load(tmp_path / "state.pt")
        return wrapped.state_dict()["scalars"].get("gain.p0", 1)

    run_ranks(2, first)
    assert run_ranks(2, second) == pytest.approx([1 / 5, 7 / 5])
    assert run_ranks(3, second) == [1, 1, 1]


def test_a_tensor_without_gradients_on_one_rank_keeps_its_gain():
    def rank(transport):
        model, wrapped = start(PLAIN, transport, adam, Stream([(90,), (90,), (90,)]))
        for step in range(3):
            gradient = torch.randn(90, generator=seeded(step))
            model.zero_grad()
            model.backward(
                [gradient * transport.rank, gradient * 1e-9**transport.rank, gradient * 0]
            )
            wrapped.step()
        assert flat(model.parameters()).isfinite().all()
        return gains_of(wrapped)

    assert run_ranks(2, rank) == [
        pytest.approx({"gain.p1": 2**0.5}),
        pytest.approx({"gain.p0": 2**0.5, "gain.p1": 1e-3}),
    ]


@pytest.mark.parametrize("reductions", [1, 2, 4])
def test_gains_follow_the_data_however_many_reductions_a_step_has(reductions):
    def rank(transport):
        optimizer = partial(adam, betas=(0.9, 0.0))
        model, wrapped = start(PLAIN, transport, optimizer, Stream([(900,)]))
        for step in range(22):
            for _ in range(reductions):
                model.p0.grad = torch.full((900,), 7.0 if transport.rank and step > 5 else 1.0)
                wrapped.synchronize()
            wrapped.optimizer.step()
        assert wrapped.stats()["residual_ratio"] > 0
        return gains_of(wrapped)["gain.p0"]

    assert run_ranks(2, rank) == pytest.approx([1 / 5, 7 / 5])


@pytest.mark.parametrize("slowed_at", [0, 3])
def test_a_group_with_a_far_lower_rate_trains_too_and_resumes_exactly(slowed_at):
    def build(transport):
        def optimizer(model):
            return torch.optim.Adam([{"params": [p]} for p in model.parameters()], 0.01)

        return start(PLAIN, transport, optimizer, Stream([(300,), (1000,), (300,)]))

    def rank(transport):
        model, wrapped = build(transport)
        train(wrapped, model, transport.rank, range(slowed_at))
        wrapped.optimizer.param_groups[0]["lr"] = 1e-4
        train(wrapped, model, transport.rank, range(slowed_at, 100))
        before = model.p0.detach().clone()
        train(wrapped, model, transport.rank, range(100, 200))
        assert (model.p0 != before).float().mean() > 0.5
        assert len(wrapped.synchronizer.context.buckets) == 2

        wrapped.optimizer.param_groups[0]["lr"] = 0.01
        other, resumed = build(transport)
        for old, new in (model, other), (wrapped.optimizer, resumed.optimizer), (wrapped, resumed):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
        for pair in (wrapped, model), (resumed, other):
            train(*pair, transport.rank, range(3))
        assert_same(flat(other.parameters()), flat(model.parameters()))

    run_ranks(2, rank)


def test_two_parameters_on_one_tensor_move_as_one():
    def rank(transport):
        model = Stream([(90,), (90,)])
        model.p1.data = model.p0.data
        spec, initial = "drift:lead=0,density=1,values=fp32", model.p0.detach().clone()
        _, wrapped = start(spec, transport, lambda m: sgd(m, lr=1, momentum=0), model)
        train(wrapped, model, transport.rank, range(2))
        owed = sum(sum(model.gradients(r, step)) for r in range(2) for step in range(2)) / 2
        torch.testing.assert_close(initial - model.p0, owed)
        model.p0.grad[3] = torch.inf if transport.rank else 0
        wrapped.synchronize()
        assert model.p1.grad.isnan().all()

    run_ranks(2, rank)
