"""`adam_residual`, and `drift` by block, over ranks in one process."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import optim

from benchmarks.in_process import run_ranks
from slimgrad import ConfigError, parse_spec
from slimgrad.checkpoint.saver import Saver
from slimgrad.plan.timing import Echo, Rank
from tests.comm.strict import run_strictly
from tests.contract import blockwise
from tests.engines import start
from tests.models import Stream, adam, assert_same, flat, seeded, train

BY_BLOCK = "drift:lead=0,blocks=true,outer_rate=measured"
both = pytest.mark.parametrize("spec", ["adam_residual:outer_rate=measured", BY_BLOCK])


def noisy(model, wrapped, rank, steps):
    """The gradient has a part that lasts, and more noise."""
    for step in steps:
        for i, p in enumerate(model.parameters()):
            p.grad = 0.3 * torch.randn(p.shape, generator=seeded(i))
            p.grad += torch.randn(p.shape, generator=seeded(i, rank, step))
        wrapped.step()


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("way", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(("coupled", "amsgrad"), [(False, False), (True, False), (False, True)])
def test_each_of_torchs_adams_follows_the_equations(coupled, amsgrad, way, ranks):
    text, shapes = "adam_residual:density=0.14,ramp=6,outer_rate=1.5", [(19, 23), (1,), (700,)]
    settings = blockwise.Adam(
        [0.01 * (1 + t % 3) for t in range(9)], coupled=coupled, amsgrad=amsgrad
    )

    def gradients(rank, step):
        return [g * 3**rank / (1 + step) for g in Stream(shapes).gradients(rank, step)]

    def rank(transport):
        kind = partial(optim.Adam if coupled else optim.AdamW, amsgrad=amsgrad, **way)
        make = lambda m: kind(m.parameters(), 1, (0.9, 0.99), 1e-3, 0.1)  # noqa: E731
        model, wrapped = start(text, transport, make, Stream(shapes))
        for step, rate in enumerate(settings.rates):
            wrapped.optimizer.param_groups[0]["lr"] = rate
            model.zero_grad()
            model.backward(gradients(transport.rank, step))
            wrapped.step()
        return flat(model.parameters())

    every = [[flat(gradients(r, step)) for r in range(ranks)] for step in range(9)]
    start_at = flat(Stream(shapes).parameters())
    expected = blockwise.simulate(parse_spec(text), shapes[::-1], start_at, every, settings)
    first, *others = run_ranks(ranks, rank)
    assert_same(first, others[-1])
    torch.testing.assert_close(first, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_it_sends_a_hundredth_of_the_bytes_and_keeps_only_the_servers_share(ranks):
    rank = Rank("auto", Echo(ranks), [(4096, 1024)], optimizer="adamw")
    counts, gradient = rank.synchronizer.meter.counts, torch.ones(2**22)
    counts["steps"] = 99
    for _ in range(10):
        rank.step(gradient)
    assert counts["dense_bytes"] > 100 * counts["bytes_sent"]
    state, share = Saver(rank.synchronizer).state_dict(), 2**22 // ranks * (ranks > 2)
    served = state["served_state"].get("server_residual", {}).get("0", {})
    assert (state["state"], sum(map(len, served.values()))) == ({}, share)
    assert rank.synchronizer.state_bytes() == 4 * share


def test_its_first_sixty_steps_send_a_25th_of_the_bytes():
    rank = Rank("auto", Echo(4), [(1024, 512)], optimizer="adamw")
    for _ in range(60):
        rank.step(torch.ones(2**19))
    stats = rank.synchronizer.stats()
    assert 25 < stats["dense_bytes"] / stats["bytes_sent"] < 30


@both
def test_two_nodes_send_one_way_and_all_rates_share_a_bucket(spec):
    def rank(transport):
        def by_layer(model):
            return optim.AdamW(
                [{"params": [p], "lr": 0.1**i} for i, p in enumerate(model.parameters())]
            )

        model, wrapped = start(spec, transport, by_layer, Stream([(300,)] * 5))
        train(wrapped, model, transport.rank, range(5))
        before, first = flat(model.parameters()).view(5, -1), len(transport.started)
        train(wrapped, model, transport.rank, [5])
        moved = (flat(model.parameters()).view(5, -1) - before).abs().amax(1).flip(0)
        assert (moved / 0.1 ** torch.arange(5)).log().abs().max() < 1.5
        return transport.started[first:]

    assert run_strictly(2, rank)[0] == ["summary", "steps", "rates", "update.0.share"]


@both
@pytest.mark.parametrize("more", ["ramp=0", "exclude=p0"])
def test_weight_decay_is_dense_trainings_for_rows_that_no_batch_touches(spec, more):
    def rank(transport):
        model, wrapped = start(f"{spec},{more}", transport, partial(adam, weight_decay=0.5))
        before = model.p0[5:].detach().clone()
        for step in range(30):
            model.zero_grad()
            model.backward(model.gradients(transport.rank, step))
            model.p0.grad[5:] = 0
            wrapped.step()
        torch.testing.assert_close(model.p0[5:], before * (1 - 0.01 * 0.5) ** 30)

    run_ranks(3, rank)


@both
def test_a_row_that_one_rank_knows_well_follows_that_rank(spec):
    """The others pull the other way, each with a hundredth of its force."""

    def rank(transport):
        model, wrapped = start(spec, transport, adam, Stream([(4, 64)]))
        before = model.p0.detach().clone()
        for _ in range(40):
            model.p0.grad = torch.full((4, 64), -0.01)
            model.p0.grad[transport.rank] = 1
            wrapped.step()
        return (before - model.p0).min()

    assert run_ranks(4, rank)[0] > 0.1


def test_ranks_that_pull_apart_settle_where_their_mean_gradient_is_zero():
    """Every row is alike on all ranks. In each entry one rank is far from the other three."""
    targets = (torch.arange(256) % 4 == torch.arange(4)[:, None]) * 1.0

    def rank(transport):
        model, wrapped = start("auto", transport, partial(adam, weight_decay=0), Stream([(2, 256)]))
        model.p0.data.zero_()
        for step in range(300):
            wrapped.optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 300)
            model.p0.grad = model.p0.detach() - targets[transport.rank]
            wrapped.step()
        return model.p0.mean().item()

    assert run_ranks(4, rank)[0] == pytest.approx(1 / 4, abs=0.04)  # A vote would end near 0.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_narrow_weights_and_moments_go_where_wide_ones_do(dtype, fused):
    def rank(kind, transport):
        model = Stream([(40, 50), (70,)]).to(kind)
        _, wrapped = start("auto", transport, partial(adam, eps=1e-3, fused=fused), model)
        before = flat(model.parameters())
        train(wrapped, model, transport.rank, range(40))
        assert wrapped.optimizer.state[model.p0]["exp_avg"].dtype is kind
        return flat(model.parameters()) - before

    (narrow, other, _), (wide, *_) = (run_ranks(3, partial(rank, k)) for k in (dtype, torch.float))
    assert_same(narrow, other)
    assert (narrow - wide).norm() < 0.15 * wide.norm()


def test_a_second_moment_that_has_underflowed_does_not_throw_the_weights():
    def rank(transport):
        model, wrapped = start("auto", transport, adam)
        before = flat(model.parameters())
        train(wrapped, model, transport.rank, range(3))
        zero = lambda *_: wrapped.optimizer.state[model.p0]["exp_avg_sq"].zero_()  # noqa: E731
        hook = wrapped.optimizer.register_step_post_hook(zero)
        wrapped.optimizer._optimizer_step_post_hooks.move_to_end(hook.id, last=False)
        train(wrapped, model, transport.rank, [3])
        assert (flat(model.parameters()) - before).abs().max() < 1

    run_ranks(2, rank)


def test_stock_adam_resumes_from_its_checkpoint_and_it_from_stock_adams():
    def rank(transport):
        def move(spec, saved):
            model, wrapped = start(spec, transport, adam, Stream([(50, 60)]))
            if saved:
                wrapped.optimizer.load_state_dict(copy.deepcopy(saved))
            lengths = []
            for step in range(40):
                before = flat(model.parameters())
                noisy(model, wrapped, transport.rank, [step + 40 * bool(saved)])
                lengths.append((flat(model.parameters()) - before).norm())
            return max(lengths[:5]) / lengths[-1], wrapped.optimizer.state_dict()

        (_, ours), (_, stock) = (move(spec, None) for spec in ("auto", "none"))
        assert ours["param_groups"] == stock["param_groups"]
        assert ours["state"][0].keys() == stock["state"][0].keys()
        assert move("none", ours)[0] < 1.5
        assert move("auto", stock)[0] < 1.5

    run_ranks(2, rank)


@both
def test_parameters_that_are_not_ours_take_their_optimizers_own_steps(spec):
    """As a learnt temperature outside the wrapped model does."""

    def rank(transport):
        own, plain = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
        make = lambda m: optim.AdamW([*m.parameters(), own], 0.01, (0.0, 0.9))  # noqa: E731
        model, wrapped = start(spec, transport, make)
        stock = optim.AdamW([plain], 0.01, (0.0, 0.9))
        for step in range(4):
            model.backward(model.gradients(transport.rank, step))
            own.grad = plain.grad = torch.randn(3, generator=seeded(step))
            wrapped.step()
            stock.step()
        assert_same(own, plain)
        assert [len(group["params"]) for group in wrapped.optimizer.param_groups] == [7]

    run_ranks(2, rank)


def test_two_models_may_share_an_optimizer():
    def rank(transport):
        results = []
        for shared in True, False:
            models = [Stream([(90, 9)]), Stream([(300,)])]
            joint = optim.AdamW([m.p0 for m in models], 0.01, weight_decay=0.5)
            own = [joint if shared else adam(m, weight_decay=0.5) for m in models]
            parts = [
                start("auto", transport, lambda _, o=o: o, m)
                for m, o in zip(models, own, strict=True)
            ]
            for step in range(6):
                for model, wrapped in parts:
                    model.p0.grad = model.gradients(transport.rank, step)[0]
                    wrapped.synchronize()
                for _, wrapped in parts[shared:]:
                    wrapped.optimizer.step()
            results.append(flat(m.p0 for m in models))
        assert_same(*results)

    run_ranks(3, rank)


@both
def test_a_rank_that_skips_takes_the_others_rate_and_decay(spec):
    def rank(transport):
        model, wrapped = start(spec, transport, partial(adam, weight_decay=0.5))
        schedule = optim.lr_scheduler.ExponentialLR(wrapped.optimizer, 0.5)
        for step in range(6):
            model.backward(model.gradients(transport.rank, step))
            wrapped.synchronize()
            if step % 2 or transport.rank:
                wrapped.optimizer.step()
                schedule.step()
            wrapped.optimizer.zero_grad()
        return flat(model.parameters())

    first, *others = run_ranks(3, rank)
    assert_same(first, others[0])


def test_a_run_from_more_nodes_lets_go_of_its_server(tmp_path):
    def rank(transport):
        model, wrapped = start("auto", transport, adam)
        if transport.size == 2:
            wrapped.load(tmp_path / "state.pt")
        train(wrapped, model, transport.rank, range(3))
        wrapped.save(tmp_path / "state.pt")
        return bool(wrapped.state_dict()["served_state"])

    assert (run_ranks(3, rank), run_ranks(2, rank)) == ([True] * 3, [False] * 2)


@both
def test_progress_and_alignment_follow_the_weights_and_fall_when_a_run_lags(spec):
    def rank(text, transport):
        model, wrapped = start(text, transport, partial(adam, weight_decay=0), Stream([(256, 256)]))
        assert math.isnan(wrapped.stats()["progress"])
        noisy(model, wrapped, transport.rank, range(100))
        return flat(model.parameters()) - flat(Stream([(256, 256)]).parameters()), wrapped.stats()

    specs = "none", f"{spec},ramp=0", f"{spec},ramp=0,density=0.002"
    (dense, _), (_, usual), (_, lagging) = found = [
        run_ranks(4, partial(rank, s))[0] for s in specs
    ]
    for moved, stats in found[1:]:
        assert stats["progress"] == pytest.approx(float(moved @ dense / (dense @ dense)), abs=0.25)
    assert usual["progress"] > 0.7
    assert usual["alignment"] > 0.9
    assert lagging["progress"] < usual["progress"] - 0.15
    assert lagging["alignment"] < usual["alignment"] - 0.15


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("adam_residual:values=bf16", "one of sign"),
        ("adam_residual:momentum=0.5", "no use for it"),
        ("adam_residual:density=1e-6", "too low. Raise it"),
        ("drift:blocks=true", "needs lead=0"),
        ("drift:lead=0,blocks=true,values=int8", "sends signs"),
        ("drift:lead=0,ramp=5", "needs lead=0 and blocks=true"),
    ],
)
def test_a_wrong_key_is_refused(text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse_spec(text)


def test_another_optimizer_is_refused_by_name():
    def rank(transport):
        with pytest.raises(ConfigError, match=r"NAdam is not torch's .* Use auto"):
            start("adam_residual", transport, lambda m: optim.NAdam(m.parameters()))

    run_ranks(1, rank)


@pytest.mark.parametrize("habit", ["mending NaN", "dropping the gradients"])
def test_a_step_that_is_not_exchanged_keeps_the_ranks_together(habit):
    def rank(transport):
        model, wrapped = start("auto", transport, adam)
        train(wrapped, model, transport.rank, range(5))
        model.p4.grad[0] = torch.inf if habit == "mending NaN" else 0
        wrapped.synchronize()
        if habit != "mending NaN":
            wrapped.optimizer.zero_grad(set_to_none=False)
        for p in model.parameters():
            p.grad.nan_to_num_(0)
        wrapped.optimizer.step()
        return flat(model.parameters())

    assert_same(*run_ranks(2, rank))


@pytest.mark.parametrize("cause", ["a rate of 0", "dense momentum"])
def test_what_has_piled_up_in_the_first_moment_does_not_come_at_once(cause):
    def rank(transport):
        def move(rate, steps):
            wrapped.optimizer.param_groups[0]["lr"], before = rate, flat(model.parameters())
            for _ in range(steps):
                model.p0.grad = torch.ones(40, 64)
                wrapped.step()
            return (flat(model.parameters()) - before).abs().mean() / steps

        model, wrapped = start("auto:ramp=0", transport, adam, Stream([(40, 64)]))
        saved = copy.deepcopy(model.state_dict())
        move(0.01 * (cause != "a rate of 0"), 60)
        if cause == "dense momentum":
            model.load_state_dict(saved)
            wrapped.optimizer.state[model.p0]["exp_avg"].fill_(1)
        return move(0.01, 5)

    assert run_ranks(2, rank)[0] < 0.0125


def test_a_hook_that_was_added_later_may_set_the_decay_and_freeze():
    def rank(transport):
        model, wrapped = start("auto", transport, adam, Stream([(9,), (9,)]))
        before = copy.deepcopy(model)

        def hook(optimizer, *_):
            optimizer.param_groups[0]["weight_decay"], model.p1.grad = 2.0, None

        wrapped.optimizer.register_step_pre_hook(hook)
        for _ in range(5):
            model.p0.grad, model.p1.grad = torch.zeros(9), torch.ones(9)
            wrapped.step()
        torch.testing.assert_close(model.p0, before.p0 * 0.98**5)
        assert_same(model.p1, before.p1)

    run_ranks(2, rank)
