"""The cap on momentum, over ranks in one process."""

import logging
from functools import partial

import pytest
import torch
from lion_pytorch import Lion
from schedulefree import AdamWScheduleFree

from benchmarks.in_process import run_ranks
from slimgrad import parse_spec
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.momentum import MomentumCap
from tests.engines import start
from tests.models import Stream, adam, flat, sgd, train


@pytest.mark.parametrize("optimizer", [adam, sgd])
@pytest.mark.parametrize("method", ["drift:", "topk:"])
def test_a_cap_on_the_momentum_holds_only_within_the_step(method, optimizer):
    """It equals a script that sets the lower values itself, under a schedule of the momentum."""

    def run(capped):
        def rank(transport):
            spec = f"{method}warmup_steps=1,momentum={0.9 if capped else 'keep'}"
            model, wrapped = start(spec, transport, optimizer)
            schedule = torch.optim.lr_scheduler.OneCycleLR(wrapped.optimizer, 0.1, total_steps=10)
            for step in range(8):
                group = wrapped.optimizer.param_groups[0]
                before = {key: value for key, value in group.items() if key != "params"}
                if step and not capped and optimizer is adam:
                    group["betas"] = (min(group["betas"][0], 0.9), 0.999)
                elif step and not capped and group["momentum"] > 0.9:
                    group.update(dampening=1 - 0.1 / (1 - group["momentum"]), momentum=0.9)
                train(wrapped, model, transport.rank, [step])
                assert not capped or before.items() <= group.items()
                group.update({key: before[key] for key in before.keys() & {"dampening"}})
                schedule.step()
            wrapped.average_parameters()
            return flat(model.parameters())

        return run_ranks(2, rank)[0]

    torch.testing.assert_close(run(capped=True), run(capped=False))


@pytest.mark.parametrize(("cap", "nesterov"), [(0.5, False), (0.5, True), (0, False), (0, True)])
def test_sgds_step_keeps_its_size_when_the_cap_sets_in(cap, nesterov):
    def rank(transport):
        spec, model = f"none:warmup_steps=150,momentum={cap}", Stream([(1,)])
        _, wrapped = start(spec, transport, lambda m: sgd(m, lr=0.01, nesterov=nesterov), model)
        for step in range(155):
            model.p0.data.zero_()
            model.p0.grad = torch.ones(1)
            wrapped.step()
            assert step < 145 or model.p0.item() == pytest.approx(-0.1, rel=1e-4)

    run_ranks(1, rank)


def test_the_change_is_one_warning_also_if_a_schedule_brings_it_about(caplog):
    def rank(transport):
        model, wrapped = start("drift:lead=0", transport, lambda m: adam(m, betas=(0.0, 0.99)))
        for step in range(4):
            assert ("betas" in caplog.text) == (step > 1) or transport.rank
            wrapped.optimizer.param_groups[0]["betas"] = step / 4, 0.99
            train(wrapped, model, transport.rank, [step])

    run_ranks(2, rank)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "betas (0.0, 0.99) in place of (0.25, 0.99)" in record.getMessage()


@pytest.mark.parametrize("cap", [0, 0.5])
def test_rmsprops_step_keeps_its_size_under_the_cap_and_goes_on_without_it(cap):
    def rank(transport):
        make = partial(torch.optim.RMSprop, lr=0.01, alpha=0.0, momentum=0.9)
        model = Stream([(1,)])
        _, wrapped = start(f"none:momentum={cap}", transport, lambda m: make(m.parameters()), model)
        for _ in range(20):
            model.p0.data.zero_()
            model.p0.grad = torch.ones(1)
            wrapped.step()
        assert model.p0.item() == pytest.approx(-0.1, rel=1e-4)
        wrapped.remove()
        wrapped.optimizer.step()

    run_ranks(1, rank)


@pytest.mark.parametrize(
    ("kind", "most", "changes"),
    [
        (torch.optim.Muon, 0.5, {"momentum": 0.5}),
        (torch.optim.Muon, 0, {"momentum": 0.85}),
        (Lion, 0, {"betas": (0.8, 0.99)}),
        (AdamWScheduleFree, 0.5, {}),
    ],
)
def test_the_cap_spares_what_an_optimizer_cannot_do_without(kind, most, changes):
    optimizer = kind([torch.nn.Parameter(torch.ones(2, 2))])
    before, cap = dict(optimizer.param_groups[0]), MomentumCap(Optimizers(optimizer), warns=False)
    cap.follow(parse_spec(f"topk:momentum={most}"))
    cap.lower(optimizer)
    assert optimizer.param_groups[0] == before | changes
