"""What `auto` chooses, and how it resumes."""

import copy
import logging
from dataclasses import replace
from functools import partial

import pytest
import torch
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import optim

from benchmarks.in_process import run_ranks
from slimgrad import parse_spec
from slimgrad.drivers.driver import Engine
from slimgrad.layout.buckets import Parameter
from slimgrad.methods import auto
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.synchronizer import Synchronizer
from tests.engines import start
from tests.models import adam, assert_same, flat, train

FOR_ADAM, FOR_ITS_KIN = "adam_residual:ramp=100", "drift:lead=0,blocks=true,outer_rate=measured"
COMMON_FOR_SGD = "topk:density=0.2,values=int8,two_way=true"


def test_what_is_changed_or_measured_badly_is_logged_once(caplog):
    caplog.set_level(logging.INFO, "slimgrad")
    for spec in ("auto", "drift:momentum=keep", "drift:lead=0", "topk", "none"):
        run_ranks(2, lambda t, spec=spec: start(spec, t, adam))
    assert caplog.text.count(f"{parse_spec(FOR_ADAM)} on 2 ranks") == 1
    assert caplog.text.count("betas (0.0, 0.999) in place of (0.9, 0.999)") == 1
    assert caplog.text.count("measured badly") == 1
    assert "topk measured badly with Adam. Use auto, which here is adam_residual:" in caplog.text


def test_auto_resumes_with_the_spec_that_it_saved(monkeypatch):
    def first(transport):
        model, wrapped = start("auto:exclude=p4,warmup_steps=1,bucket_size=99", transport, adam)
        train(wrapped, model, transport.rank, range(3))
        saved = copy.deepcopy([part.state_dict() for part in (wrapped, model, wrapped.optimizer)])
        train(wrapped, model, transport.rank, range(3, 6))
        return saved, wrapped.state_dict(), flat(model.parameters())

    def second(transport):
        saved, state, weights = results[transport.rank]
        model, wrapped = start("auto", transport, adam)
        assert wrapped.method.spec.method == "topk"
        for part, content in zip((wrapped, model, wrapped.optimizer), saved, strict=True):
            part.load_state_dict(content)
        train(wrapped, model, transport.rank, range(3, 6))
        assert_same(wrapped.state_dict() | {"stats": 0}, state | {"stats": 0})
        assert_same(flat(model.parameters()), weights)

    results = run_ranks(2, first)
    later = auto.Choice(parse_spec("topk"))
    monkeypatch.setattr("slimgrad.drivers.selection.explained", lambda *_: later)
    run_ranks(2, second)


def test_a_run_that_saved_drift_keeps_it_when_the_optimizer_gains_a_group():
    def rank(transport):
        model, wrapped = start("auto", transport, adam)
        saved = start("drift:lead=0,outer_rate=measured", transport, adam)[1].state_dict()
        wrapped.load_state_dict(saved)
        wrapped.optimizer.add_param_group({"params": [torch.zeros(1)]})
        train(wrapped, model, transport.rank, range(2))
        assert wrapped.state_dict()["spec"] == saved["spec"]

    run_ranks(2, rank)


def test_an_adam_with_a_step_of_its_own_keeps_drift_whatever_its_name():
    class AdamW(optim.AdamW):
        def step(self):
            pass

    assert chosen(AdamW) == parse_spec(FOR_ITS_KIN)


def test_parameters_on_one_tensor_keep_drift():
    first = torch.nn.Parameter(torch.zeros(3))
    optimizers = Optimizers(optim.Adam([first, torch.nn.Parameter(first.data)]))
    assert auto.choose(parse_spec("auto"), optimizers, False) == parse_spec(FOR_ITS_KIN)


def test_keys_given_to_auto_hold_over_the_saved_ones():
    def rank(transport):
        _, wrapped = start("auto:density=0.2", transport, adam)
        wrapped.load_state_dict(start("drift:lead=0.5", transport, adam)[1].state_dict())
        assert wrapped.method.spec == parse_spec("drift:lead=0.5,density=0.2")

    run_ranks(1, rank)


def chosen(*kinds, spec="auto", sharded=False, safe=False):
    optimizers = Optimizers([kind([torch.zeros(2, 2)]) for kind in kinds])
    return auto.choose(parse_spec(spec), optimizers, sharded, safe)


def test_auto_passes_its_keys_on():
    keys = "density=0.1,exclude=bias"
    assert chosen(optim.Adam, spec=f"auto:{keys}") == parse_spec(f"{FOR_ADAM},{keys}")
    assert chosen(optim.Adam, spec="auto:density=0.0052").decay == 0.995
    assert chosen(optim.Adam, spec="auto:density=0.0001").decay == 0.999
    plain = parse_spec("drift:lead=0,outer_rate=measured,values=bf16,density=0.004,decay=0.995")
    assert chosen(optim.Adam, spec="auto:density=0.004,values=bf16") == plain
    assert chosen(optim.Adam, spec="auto:momentum=keep") == parse_spec(
        f"{FOR_ITS_KIN},momentum=keep"
    )
    assert chosen(optim.Adam, spec="auto:ramp=0").ramp == 0
    assert chosen(optim.Adam, spec="auto:ramp=0,values=bf16").ramp is None
    assert chosen(optim.Adam, spec="auto:outer_rate=1").outer_rate == 1
    for kind in optim.SGD, optim.LBFGS:  # Their methods have no such key.
        assert chosen(kind, spec="auto:outer_rate=1") == chosen(kind)


@pytest.mark.parametrize(
    ("kinds", "spec"),
    [
        ([partial(optim.SGD, momentum=0.9)], "sgd_residual"),
        ([partial(optim.SGD, momentum=0.5)], "sgd_residual:density=0.333"),
        ([optim.SGD], "sgd_residual:density=1"),
        ([Lion], f"{FOR_ITS_KIN},density=0.143"),
        ([AdamWScheduleFree], "two_bit"),
        ([Prodigy, optim.AdamW], "two_bit:warmup_steps=50"),
        ([Prodigy, optim.ASGD], auto.SAFE),
        ([optim.AdamW], FOR_ADAM),
        ([optim.Adam, partial(optim.AdamW, amsgrad=True, betas=(0.85, 0.9))], FOR_ADAM),
        ([partial(optim.Adam, betas=(0.5, 0.9))], "adam_residual:density=0.26,decay=0.5"),
        ([optim.NAdam], FOR_ITS_KIN),
        ([optim.Adafactor, optim.SGD], FOR_ITS_KIN),
        ([optim.RMSprop, optim.AdamW], "drift:lead=0,blocks=true,density=0.1,decay=0.99"),
        ([optim.Muon, optim.AdamW], f"{FOR_ITS_KIN},density=0.143"),
        ([optim.ASGD], auto.SAFE),
        ([optim.LBFGS], "none"),
    ],
)
def test_auto_follows_the_optimizers(kinds, spec):
    assert chosen(*kinds) == parse_spec(spec)


def test_auto_follows_the_engine_and_the_script():
    assert chosen(optim.AdamW, sharded=True) == parse_spec(auto.SHARDED)
    for kind in optim.SGD, optim.ASGD, Lion, Prodigy:
        common = chosen(optim.SGD if kind is optim.SGD else optim.ASGD, safe=True)
        assert chosen(kind, sharded=True) == replace(common, two_way=False)
    for spec in "auto:common_gradients=true", "auto:values=int8":
        assert chosen(optim.SGD, spec=spec) == parse_spec(COMMON_FOR_SGD)
    assert chosen(optim.Muon, safe=True) == parse_spec(auto.SAFE)
    assert chosen(Prodigy, safe=True) == parse_spec("two_bit:warmup_steps=50")
    assert chosen(optim.AdamW, safe=True) == parse_spec(auto.SAFE)


@pytest.mark.parametrize(
    ("make", "sharded", "reason"),
    [
        (torch.optim.AdamW, False, None),
        (torch.optim.AdamW, True, "split over all ranks"),
        (partial(torch.optim.Adam, betas=(0.5, 0.9)), False, "first beta is 0.5"),
        (torch.optim.NAdam, False, "NAdam is not torch's or DeepSpeed's Adam"),
        (torch.optim.SGD, False, "the optimizer is SGD"),
        (torch.optim.Rprop, False, "the optimizer is Rprop, and it may need the mean gradient"),
        (torch.optim.LBFGS, False, "the optimizer is LBFGS"),
    ],
)
def test_every_other_choice_than_the_usual_one_is_logged_with_its_reason(
    make, sharded, reason, caplog
):
    def run(transport):
        weights, engine = torch.zeros(100, requires_grad=True), Engine(sharded=sharded)
        parts = parse_spec("auto"), transport, make([weights]), [Parameter("w", weights)]
        (synchronizer := Synchronizer(*parts, engine=engine)).attach()
        synchronizer.remove()

    with caplog.at_level("INFO", "slimgrad"):
        run_ranks(2, run)
    told = [line for line in caplog.messages if "departs from its usual choice" in line]
    assert [reason in line for line in told] == [True] * bool(reason)
