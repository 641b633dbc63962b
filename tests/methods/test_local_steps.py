"""Local steps, over ranks in one process and a transport as strict as NCCL."""

import logging
from functools import partial

import pytest
import torch

from slimgrad import ConfigError, parse_spec
from slimgrad.drivers.health_line import FIRST
from slimgrad.errors import MessageError
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.sample import Sample
from tests.comm.strict import run_strictly
from tests.contract import blockwise, equations, local
from tests.contract.test_contract import held_back, put
from tests.drivers.test_damage import damage
from tests.engines import start
from tests.models import Network, Stream, adam, assert_same, flat, sgd, train

SPEC = "local_steps:density=0.1,bucket_size=200,ramp=0"


def shared(results):
    for other in results[1:]:
        assert_same(other, results[0])
    assert results[0].isfinite().all()
    return results[0]


def test_the_defaults_follow_the_period_and_the_outer_rate():
    assert [parse_spec(f"local_steps:period={p}").delay for p in (1, 2, 3)] == [0, 0, 1]
    measured, fixed = map(parse_spec, ["local_steps", "local_steps:outer_rate=5"])
    assert (measured.ramp, measured.momentum, fixed.ramp, fixed.momentum) == (100, 0, 0, 0.5)
    with pytest.raises(ConfigError, match="Raise period to 5, or lower delay"):
        parse_spec("local_steps:period=4,delay=2")


@pytest.mark.parametrize("steps", [16, 17, 18])
@pytest.mark.parametrize("timing", ["period=1", "period=3", "period=7,delay=3"])
def test_buckets_take_turns_and_gradients_are_taken_at_a_ranks_own_weights(timing, steps):
    text = f"{SPEC},{timing},values=fp32,outer_rate=1.6"

    def rank(transport):
        model, wrapped = start(text, transport, lambda m: sgd(m, lr=0.002), Network())
        train(wrapped, model, transport.rank, range(steps))
        sizes = [bucket.size for bucket in wrapped.synchronizer.context.buckets]
        return flat(model.parameters()), flat(model.eval().parameters()), sizes

    def gradient(step, rank, weights):
        put(plain, weights)
        return flat(torch.autograd.grad(plain.loss(rank, step), list(plain.parameters())))

    own, evaluated, sizes = zip(*run_strictly(3, rank), strict=True)
    plain, spec = Network(), parse_spec(text)
    assert len(sizes[0]) > 3
    expected = equations.local_steps(
        spec, flat(plain.parameters()), gradient, [0.002] * steps, 0.9, 3, sizes=sizes[0]
    )
    torch.testing.assert_close([*own, shared(evaluated)], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("timing", ["period=4", "period=7,delay=3"])
def test_the_defaults_follow_their_equations_under_adamw(timing, ranks):
    """Rank r's gradients count 3**r times, so the rows' means differ."""
    text, settings = f"local_steps:ramp=9,{timing}", blockwise.Adam([0.01, 0.02, 0.015] * 8)

    def gradients(rank, step):
        return [g * 3**rank for g in Stream().gradients(rank, step)]

    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), 1, (0.9, 0.99), settings.eps, 0.1)

    def rank(transport):
        model, wrapped = start(text, transport, optimizer, small(Stream()))
        for step, rate in enumerate(settings.rates):
            wrapped.optimizer.param_groups[0]["lr"] = rate
            model.zero_grad()
            model.backward(gradients(transport.rank, step))
            wrapped.step()
        assert wrapped.optimizer.param_groups[0]["lr"] == rate
        return flat(model.parameters()), flat(model.eval().parameters())

    def small(model):
        """Or the rounding of the weights would tip some picks."""
        for p in model.parameters():
            p.data /= 64
        return model

    first = flat(small(Stream()).parameters())
    held = [Parameter("", torch.empty(shape)) for shape in Stream.SHAPES[::-1] if all(shape)]
    places = torch.arange(len(first)).split([p.weights.numel() for p in held])
    sampled = Sample(held, 64).read(places.__getitem__, first.device).long()
    joined = [[flat(gradients(rank, step)) for rank in range(ranks)] for step in range(24)]
    shapes = [p.shape for p in held]
    expected = local.with_adam(parse_spec(text), shapes, first, joined, settings, sampled)
    own, evaluated = zip(*run_strictly(ranks, rank), strict=True)
    torch.testing.assert_close([*own, shared(evaluated)], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("ranks", [2, 3])
def test_no_step_waits_for_what_it_has_started(ranks):
    def rank(transport):
        model, wrapped = start("local_steps:period=8,delay=2,ramp=0", transport, adam)
        train(wrapped, model, transport.rank, [0])
        spans, lines, now = [], set(), [1]

        def timed(stock):
            def begin(name, *args):
                began, wait = now[0], stock(name, *args)
                if name.startswith("health"):
                    lines.add(began)
                    return wait
                return lambda: (spans.append(now[0] - began), wait())[1]

            return begin

        for name in "all_gather", "all_reduce", "all_to_all":
            setattr(transport, name, timed(getattr(transport, name)))
        for now[0] in range(1, 29):
            train(wrapped, model, transport.rank, now)
        assert spans == {2: [2, 2], 3: [2, 4, 2]}[ranks] * 3  # Notes, messages, and any replies.
        assert lines == {FIRST - 1}  # Ranks do meet for the health line, every few minutes.
        assert 0.05 < wrapped.stats()["density"] < 0.6  # Each of its tensors has one short block.
        assert wrapped.stats()["residual_ratio"] > 0

    run_strictly(ranks, rank)


@pytest.mark.parametrize("more", ["period=3", "period=5,delay=2,exclude=p4", "period=2"])
def test_ranks_that_skip_and_evaluate_as_they_please_lose_nothing(more):
    def takes(rank, step):
        return (step * step + rank) % 5 and not (rank == 1 and 10 < step < 20)

    def rank(transport):
        spec, own = f"{SPEC},decay=1,outer_rate=1,values=fp32,{more}", transport.rank
        model, wrapped = start(spec, transport, lambda m: sgd(m, lr=0.1, momentum=0))
        for step in range(30):
            model.zero_grad()
            model.backward(model.gradients(own, step))
            wrapped.synchronize()
            if (step + own) % 7 == 0:
                model.state_dict()
            if takes(own, step):
                wrapped.optimizer.step()
            if (step + own) % 4 == 0 and own:
                model.eval().train()
        assert wrapped.stats()["steps"] == 30
        return flat(model.eval().parameters()), held_back(model, wrapped.state_dict())

    weights, held = zip(*run_strictly(3, rank), strict=True)
    steps = [(rank, step) for rank in range(3) for step in range(30) if takes(rank, step)]
    owed = 0.1 * sum(flat(Stream().gradients(*each)) for each in steps) / 3
    applied = flat(Stream().parameters()) - shared(weights)
    assert applied.norm() > owed.norm() / 4
    torch.testing.assert_close(applied + sum(held), owed, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_follow_fp32_ones_while_a_rank_evaluates(dtype, caplog):
    def rank(dtype, transport):
        model, spec = Stream().to(dtype), "local_steps:density=1,values=fp32,outer_rate=2"
        _, wrapped = start(spec, transport, lambda m: sgd(m, lr=0.1, momentum=0), model)
        for step in range(20):
            train(wrapped, model, transport.rank, [step])
            model.train(bool(step % 3 or transport.rank))
        return flat(model.eval().parameters())

    narrow, wide = (shared(run_strictly(2, partial(rank, t))) for t in (dtype, torch.float32))
    assert (narrow - wide).norm() < 0.02 * (wide - flat(Stream().parameters())).norm()
    assert not caplog.text


def test_two_optimizers_that_are_zeroed_in_turn_equal_two_that_are_zeroed_together(caplog):
    def halves(model):
        return [torch.optim.SGD(list(model.parameters())[i::2], 0.1) for i in range(2)]

    def rank(in_turn, transport):
        model, wrapped = start(SPEC, transport, halves)
        for step in range(12):
            model.zero_grad()
            model.backward(model.gradients(transport.rank, step))
            wrapped.synchronize()
            for optimizer in wrapped.optimizer:
                optimizer.step()
                if in_turn:
                    optimizer.zero_grad()
        return flat(model.eval().parameters())

    assert_same(*(shared(run_strictly(2, partial(rank, each))) for each in (True, False)))
    assert not caplog.text


def test_ranks_that_began_with_other_weights_are_averaged_once(caplog):
    def rank(transport):
        model, wrapped = start(SPEC, transport, adam)
        model.p4.data += transport.rank
        train(wrapped, model, transport.rank, range(12))
        return flat(model.eval().parameters())

    shared(run_strictly(3, rank))
    assert caplog.text.count("shared weights differed") == 1


def test_a_mask_after_every_step_is_not_multiplied_by_the_outer_rate(caplog):
    def rank(transport):
        model, wrapped = start("local_steps:density=0.3,outer_rate=6", transport, adam)
        for step in range(100):
            train(wrapped, model, transport.rank, [step])
            model.p4.data.zero_()
        return flat([model.eval().p4])

    assert shared(run_strictly(2, rank)).abs().max() < 0.2 * Stream().p4.abs().max()
    assert caplog.text.count("the script edits 'p4'") == 1


@pytest.mark.parametrize("stage", ["up", "down"])
@pytest.mark.parametrize("then", ["steps", "save"])
def test_a_damaged_message_raises_on_all_ranks_in_one_step(stage, then, tmp_path, caplog):
    def rank(transport):
        model, wrapped = start(SPEC, transport, adam)
        damage(transport, stage)
        train(wrapped, model, transport.rank, range(5))
        actions = {
            "steps": lambda: train(wrapped, model, transport.rank, range(5, 12)),
            "save": lambda: wrapped.save(tmp_path / "state.pt"),
        }
        with pytest.raises(MessageError, match="damaged message"):
            actions[then]()
        caplog.set_level(logging.CRITICAL, "slimgrad")
        wrapped.synchronizer.step.close()
        return wrapped.stats()["steps"]

    (steps,) = set(run_strictly(3, rank))
    assert steps < 12
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("rates", [[0, 0.01], [0.01, 0]])
def test_a_schedule_that_lags_on_one_node_leaves_one_model(rates, ranks, caplog):
    def rank(transport):
        model, wrapped = start(f"local_steps:node_size={ranks // 2}", transport, adam)
        for step in range(24):
            lag = 6 * (2 * transport.rank >= ranks)
            wrapped.optimizer.param_groups[0]["lr"] = rates[step - lag > 8]
            train(wrapped, model, transport.rank, [step])
        return flat(model.eval().parameters())

    moved = shared(run_strictly(ranks, rank)) - flat(Stream().parameters())
    assert 0.02 < moved.abs().max() < 0.5
    assert "differed" not in caplog.text


def test_a_layer_that_thaws_does_not_send_back_what_landed_while_it_was_frozen():
    def rank(transport):
        model, wrapped = start("local_steps:ramp=0", transport, lambda m: sgd(m, momentum=0))
        train(wrapped, model, transport.rank, range(4))
        for step in range(4, 30):
            wrapped.optimizer.param_groups[0]["lr"] = 0.05 * (step > 12)
            model.zero_grad()
            model.backward([0 * g for g in model.gradients(transport.rank, step)])
            wrapped.step()
            if step == 12:
                frozen = flat(model.eval().parameters())
        return frozen, flat(model.eval().parameters())

    frozen, later = map(shared, zip(*run_strictly(2, rank), strict=True))
    assert not frozen.equal(flat(Stream().parameters()))
    assert_same(later, frozen)


def test_a_node_whose_own_weights_become_nan_recovers():
    def rank(transport):
        model, wrapped = start("local_steps:node_size=2", transport, adam, Network())
        train(wrapped, model, transport.rank, range(6))
        if transport.rank >= 2:
            wrapped.optimizer.state[model.head.weight]["exp_avg_sq"][2, 3] = torch.nan
        train(wrapped, model, transport.rank, range(6, 20))
        assert flat(model.parameters()).isfinite().all()
        assert wrapped.stats()["skipped_steps"] == (transport.rank >= 2)
        wrapped.load_state_dict(wrapped.state_dict())
        return flat(model.parameters())

    shared(run_strictly(4, rank))


def test_an_edit_of_one_shard_leaves_the_ranks_of_a_node_at_one_rate():
    def rank(transport):
        model, wrapped = start("local_steps:node_size=2,ramp=0", transport, adam)
        train(wrapped, model, transport.rank, range(5))
        model.p0.data[0] = 0
        train(wrapped, model, transport.rank, range(5, 20))
        return flat(model.parameters())

    first, second, *_ = run_strictly(4, rank)
    assert_same(first, second)
