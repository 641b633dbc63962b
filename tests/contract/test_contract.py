"""What every method owes its users, on real ranks of each engine."""

import copy
import io
from functools import partial

import pytest
import torch

from slimgrad import ConfigError, parse_spec
from slimgrad.methods.registry import METHODS
from tests import launch
from tests.contract import blockwise, equations
from tests.models import (
    Network,
    Stream,
    assert_replicas_identical,
    assert_same,
    flat,
    optimizer_for,
    sgd,
    train,
)

# Where slimgrad adds in another order than the paper, values are fp32: in bf16 a last bit could
# tip a rounding, and the comparison would have to be loose.
SPECS = [
    "none",
    "fp16",
    "topk:density=0.05",
    "topk:density=0.0001,values=fp32",
    "topk:density=0.2,values=int8,warmup_steps=2",
    "topk:density=0.6",
    "topk:density=0.05,two_way=true,values=fp32",
    "two_bit:values=fp32",
    "two_bit:decay=1,block=64,values=fp32,warmup_steps=2",
    "threshold:threshold=4",
    "threshold:threshold=1e9",
    "threshold:threshold=1e-9",
    "threshold:density=0.05",
    "liec:codec=sign,block=128,period=4,values=fp32",
    "liec:codec=topk,density=0.05,period=3,warmup_steps=1,values=fp32",
    "momentum_delta:density=0.05,predictor=none,values=fp32",
    "momentum_delta:density=0.05,predictor=none,error_feedback=false,values=fp32",
    "momentum_delta:density=0.05,predictor=linear,values=fp32",
    "momentum_delta:density=0.2,predictor=estk,values=fp32",
    "momentum_delta:codec=sign,block=64,predictor=none,values=fp32",
    "momentum_delta:codec=sign,block=64,predictor=linear,values=fp32",
    "topk:density=0.3,values=sign,momentum=0.5,warmup_steps=2",
    "drift:density=0.1,lead=0.25",
    "drift:density=0.05,lead=1,decay=0.9,values=fp32,momentum=keep,warmup_steps=2",
    "drift:density=0.1,two_way=true,values=fp32",
    "drift:lead=0",
    "drift:lead=0,density=0.2,decay=1,values=fp32,momentum=0.5,warmup_steps=2",
    "drift:lead=0,two_way=false,values=fp32",
    "local_steps:density=0.1,outer_rate=1.6,values=fp32",
    "local_steps:period=2,density=0.3,outer_rate=1,decay=0.5,values=fp32",
    "cser:density=0.02,reset_density=0.1,period=3,values=fp32",
    "signsgd",
    "signsgd:beta=0",
    "co3",
    "co3:values=fp8,decay=0.5",
]
BY_BLOCK = [
    "adam_residual:ramp=5,outer_rate=2",
    "adam_residual:density=0.3,decay=0.5,ramp=1,outer_rate=1,two_way=true",
    "drift:lead=0,blocks=true,ramp=5,outer_rate=2",
]
WITH_SGD = ["sgd_residual:ramp=5", "sgd_residual:density=0.3,ramp=1,two_way=true"]
LOSSLESS = [
    "none:values=fp32",
    "topk:density=1,values=fp32",
    "topk:density=1,values=fp32,two_way=true",
    "threshold:threshold=1e-30,values=fp32",
    "liec:density=1,values=fp32,period=3",
    "momentum_delta:density=1,values=fp32,predictor=none",
    "momentum_delta:density=1,values=fp32,predictor=linear",
    "momentum_delta:density=1,values=fp32,predictor=estk",
    "drift:density=1,lead=0.5,values=fp32,momentum=keep,exclude=norm",
    "drift:density=1,lead=0,decay=1,values=fp32,momentum=keep,exclude=norm",
    "cser:density=1,values=fp32,period=2,exclude=norm",
]
# One of each kind of state, in several buckets, one of them smaller than the number of ranks.
STATEFUL = [
    f"{spec}bucket_size=218"
    for spec in (
        "none:",
        "fp16:",
        "topk:warmup_steps=1,exclude=p4,",
        "topk:two_way=true,values=int8,",
        "threshold:density=0.05,",
        "liec:period=4,",
        "liec:density=0.05,period=3,",
        "momentum_delta:predictor=linear,",
        "momentum_delta:codec=sign,predictor=none,",
        "momentum_delta:density=0.1,predictor=estk,",
        "drift:warmup_steps=1,exclude=p5,",
        "drift:lead=0,warmup_steps=1,exclude=p5,",
        "drift:lead=0,blocks=true,ramp=6,outer_rate=measured,warmup_steps=1,exclude=p5,",
        "adam_residual:ramp=6,two_way=true,warmup_steps=1,exclude=p5,",
        "sgd_residual:ramp=6,two_way=true,warmup_steps=1,exclude=p5,",
        "two_bit:warmup_steps=1,exclude=p5,",
        "local_steps:period=3,warmup_steps=1,exclude=p5,",
        "cser:period=3,",
        "signsgd:",
        "co3:",
    )
]

# Under local steps, inf and NaN are one rank's own affair.
GUARDED = [spec for spec in STATEFUL if not spec.startswith("local_steps")]


def equals_its_equations(text, engine):
    spec, model = parse_spec(text), Stream()
    rates = [0.05, 0.1, 0.1, 0.08, 0.08, 0.05, 0.03, 0.02, 0.01]
    gradients = [
        [flat(model.gradients(rank, step)) for rank in range(engine.size)]
        for step in range(len(rates))
    ]
    sizes = [p.numel() for p in model.parameters()][::-1]
    expected = equations.simulate(spec, sizes, flat(model.parameters()), gradients, rates, 0.9)
    wrapped = engine.wrap(text, model, sgd(model))
    for step, rate in enumerate(rates):
        wrapped.optimizer.param_groups[0]["lr"] = rate
        train(wrapped, model, engine.rank, [step])
    before = flat(model.parameters())
    engine.gather(before)  # All have read their own replica before any asks for the mean.
    wrapped.average_parameters()
    assert_replicas_identical(engine, model)
    torch.testing.assert_close(before, expected[engine.rank], rtol=0, atol=1e-5)
    torch.testing.assert_close(flat(model.parameters()), expected[-1], rtol=0, atol=1e-5)
    assert wrapped.stats()["steps"] == len(rates)


def equals_its_equations_by_block(text, engine):
    """Rank r's gradients count 3**r times, so the rows' means differ."""
    model = Stream()
    adam = blockwise.Adam([0.01, 0.02, 0.02, 0.015, 0.01, 0.01, 0.005, 0.01, 0.01])
    for p in model.parameters():  # Or their rounding would tip some of drift's picks.
        p.data.zero_()
    gradients = [
        [[g * 3**rank for g in model.gradients(rank, step)] for rank in range(engine.size)]
        for step in range(len(adam.rates))
    ]
    shapes, joined = Stream.SHAPES[::-1], [[*map(flat, each)] for each in gradients]
    expected = blockwise.simulate(parse_spec(text), shapes, flat(model.parameters()), joined, adam)
    optimizer = torch.optim.AdamW(model.parameters(), 1, (0.9, 0.99), adam.eps, adam.weight_decay)
    wrapped = engine.wrap(text, model, optimizer)
    for rate, each in zip(adam.rates, gradients, strict=True):
        wrapped.optimizer.param_groups[0]["lr"] = rate
        wrapped.optimizer.zero_grad()
        model.backward(each[engine.rank])
        wrapped.step()
    assert_replicas_identical(engine, model)
    torch.testing.assert_close(flat(model.parameters()), expected, rtol=0, atol=1e-5)


def equals_its_equations_with_sgd(text, engine):
    model, rates = Stream(), [0.01, 0.02, 0.02, 0.015, 0.01, 0.01, 0.005, 0.01, 0.01]
    gradients = [[flat(model.gradients(r, t)) for r in range(engine.size)] for t in range(9)]
    start = parse_spec(text), Stream.SHAPES[::-1], flat(model.parameters())
    expected = blockwise.simulate_sgd(*start, gradients, rates, weight_decay=0.1)
    wrapped = engine.wrap(text, model, sgd(model, weight_decay=0.1))
    for step, rate in enumerate(rates):
        wrapped.optimizer.param_groups[0]["lr"] = rate
        train(wrapped, model, engine.rank, [step])
    assert_replicas_identical(engine, model)
    torch.testing.assert_close(flat(model.parameters()), expected, rtol=0, atol=1e-5)


def lossless_equals_stock_sgd(spec, engine):
    def build():
        model = Network()
        groups = [
            {"params": model.conv.parameters(), "nesterov": True, "weight_decay": 0.1},
            {"params": model.norm.parameters(), "momentum": 0.0},
            {"params": model.branch.parameters(), "dampening": 0.3, "lr": 0.1},
            {"params": model.head.parameters(), "momentum": 0.5},
        ]
        return model, torch.optim.SGD(groups, lr=0.05, momentum=0.9)

    def schedule(optimizer, step):
        if step == 2:  # It replaces param_groups, so the optimizer that was wrapped goes stale.
            optimizer.load_state_dict(optimizer.state_dict())
        for group in optimizer.param_groups:
            group["lr"] = 0.0 if step == 3 else 0.1 / (step + 1)
            group["momentum"] *= 0.97

    (model, optimizer), (plain, stock) = build(), build()
    wrapped = engine.wrap(spec + ",bucket_size=300,warmup_steps=1", model, optimizer)
    for step in range(7):
        schedule(wrapped.optimizer, step)
        train(wrapped, model, engine.rank, [step])
        schedule(stock, step)
        stock.zero_grad()
        equations.mean([plain.loss(rank, step) for rank in range(engine.size)]).backward()
        stock.step()
    wrapped.average_parameters()
    torch.testing.assert_close(
        flat(model.parameters()), flat(plain.parameters()), rtol=0, atol=2e-6
    )


def put(model, vector):
    parts = vector.split([p.numel() for p in model.parameters()][::-1])
    for p, part in zip(model.parameters(), parts[::-1], strict=True):
        p.data.copy_(part.view_as(p))


def auto_with_adam_equals_its_equations_with_the_gain(outer_rate, engine):
    """Rank r's loss counts 3**r times, so the gains are far from 1. They change at step 10."""
    model, plain, n = Network(), Network(), engine.size
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), 1e-3, weight_decay=0.1)
    wrapped = engine.wrap(f"auto:values=fp32,outer_rate={outer_rate}", model, optimizer)
    spec = parse_spec("drift:lead=0,values=fp32")
    w, sizes = flat(model.parameters()), [p.numel() for p in model.parameters()][::-1]
    (e, v), s, gain = torch.zeros(2, n, len(w)), torch.zeros(len(w)), torch.ones(n, len(w))
    for step in range(13):
        put(plain, w)
        losses = (plain.loss(rank, step, weight=3**rank) for rank in range(n))
        g = torch.stack([flat(torch.autograd.grad(x, list(plain.parameters()))) for x in losses])
        v = 0.95 * v + 0.05 * g**2
        decay = 0.1 / outer_rate * (w - e / gain / outer_rate)
        u = 0.01 * (g / ((v / (1 - 0.95 ** (step + 1))).sqrt() + 1e-3) + decay)
        equations.moved(spec, w, e, s, outer_rate * gain * u, step)
        if step % 10 == 0:
            moments = torch.stack([part.mean(1) for part in v.split(sizes, 1)], 1)
            gain = (moments / moments.mean(0)).sqrt().repeat_interleave(torch.tensor(sizes), 1)
        wrapped.optimizer.zero_grad()
        model.loss(engine.rank, step, weight=3**engine.rank).backward()
        wrapped.step()
    assert_replicas_identical(engine, model)
    torch.testing.assert_close(flat(model.parameters()), w, rtol=0, atol=1e-5)


def drift_takes_gradients_ahead_with_any_optimizer(kind, engine):
    """Here the gradient depends on the weights, and a rank evaluates on its own."""

    def optimizer_of(model):
        return getattr(torch.optim, kind)(model.parameters(), 0.01, weight_decay=0.1, eps=1e-3)

    text = "drift:density=0.1,values=fp32,momentum=keep"
    model, replicas = Network(), [Network() for _ in range(engine.size)]
    wrapped, optimizers = (
        engine.wrap(text, model, optimizer_of(model)),
        list(map(optimizer_of, replicas)),
    )
    w, spec = flat(model.parameters()), parse_spec(text)
    e = torch.zeros(engine.size, len(w))
    for step in range(6):
        steps = []
        for rank, (replica, optimizer) in enumerate(zip(replicas, optimizers, strict=True)):
            put(replica, w if (rank, step) == (0, 4) else w - spec.lead * e[rank])
            optimizer.zero_grad()
            replica.loss(rank, step).backward()
            put(replica, w - e[rank])
            optimizer.step()
            steps.append(w - e[rank] - flat(replica.parameters()))
        equations.moved(spec, w, e, None, torch.stack(steps), step)
        train(wrapped, model, engine.rank, [step])
        if (engine.rank, step) == (0, 3):
            seen, wanted = flat(model.eval().parameters()), w.clone()
    wrapped.average_parameters()
    assert_replicas_identical(engine, model)
    torch.testing.assert_close(flat(model.parameters()), w, rtol=0, atol=1e-5)
    if engine.rank == 0:
        torch.testing.assert_close(seen, wanted, rtol=0, atol=1e-5)


def resumes_exactly(spec, engine):
    model = Stream()
    wrapped = engine.wrap(spec, model, optimizer_for(spec, model))
    train(wrapped, model, engine.rank, range(5))
    wrapped.average_parameters()
    saved = [model.state_dict(), wrapped.optimizer.state_dict(), wrapped.state_dict()]
    saved[:2] = copy.deepcopy(saved[:2])  # Ours is a copy already.
    train(wrapped, model, engine.rank, range(5, 10))
    wrapped.average_parameters()

    torch.save(saved, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    other = Stream()
    resumed = engine.wrap(spec, other, optimizer_for(spec, other))
    for target, state in zip((other, resumed.optimizer, resumed), saved, strict=True):
        target.load_state_dict(state)
    train(resumed, other, engine.rank, range(5, 10))
    resumed.average_parameters()
    assert_same(flat(other.parameters()), flat(model.parameters()))
    assert_same(without_bytes(resumed.state_dict()), without_bytes(wrapped.state_dict()))
    assert_replicas_identical(engine, other)


def without_bytes(state):
    return {**state, "stats": state["stats"]["steps"]}


def non_finite_step_leaves_no_trace(spec, engine):
    def run(poisoned):
        model = Stream()
        wrapped = engine.wrap(spec, model, optimizer_for(spec, model))
        for step, (parameter, entry) in enumerate(
            [(0, 0), (5, 9), (2, 0), (0, 300), (4, 7), (0, 436)]
        ):
            if poisoned:  # In each bucket and shard in turn, on each rank in turn.
                gradients = model.gradients(engine.rank, 99)
                if engine.rank == step % engine.size:
                    gradients[parameter].view(-1)[entry] = torch.nan if step % 2 else -torch.inf
                wrapped.optimizer.zero_grad()
                model.backward(gradients)
                wrapped.synchronize()
                assert not flat(p.grad for p in model.parameters()).isfinite().any()
                getattr(wrapped, "skip", lambda: None)()  # DeepSpeed skips by itself.
            train(wrapped, model, engine.rank, [step])
        wrapped.average_parameters()
        return {"weights": flat(model.parameters()), **without_bytes(wrapped.state_dict())}

    assert_same(run(poisoned=True), run(poisoned=False))


def held_back(model, state):
    """Return this rank's share of the mean gradients that have not been applied yet."""
    held = {name: torch.zeros(p.numel()) for name, p in model.named_parameters()}
    for name, residual in state["state"].get("residual", {}).items():
        held[name] += residual.flatten() / state["ranks"]
    for name, ranges in state["served_state"].get("server_residual", {}).items():
        for at, residual in ranges.items():
            held[name][at : at + len(residual)] += residual
    return flat(held.values())


def loses_no_gradient(spec, engine):
    """What was applied, plus what is still held, is the sum of the gradients, in any buckets."""
    model, steps, state = Stream(), 0, None
    start = flat(model.parameters())
    for bucket_size in (218, 1000, 64):
        model = copy.deepcopy(model)  # Without the hooks of the last optimizer.
        wrapped = engine.wrap(
            f"{spec},bucket_size={bucket_size}", model, sgd(model, lr=1, momentum=0)
        )
        if state:
            wrapped.load_state_dict(state)
        train(wrapped, model, engine.rank, range(steps, steps + 3))
        steps += 3
        wrapped.average_parameters()
        state = wrapped.state_dict()
    held = sum(engine.gather(held_back(model, state)))
    total = sum(flat(model.gradients(r, t)) for r in range(engine.size) for t in range(steps))
    assert held.abs().max() > 0.1
    applied = start - flat(model.parameters())
    torch.testing.assert_close(applied + held, total / engine.size, rtol=0, atol=3e-5)


def strided_and_narrow_gradients_give_the_same_result(spec, engine):
    def run(strided):
        model = Stream()
        if strided:
            model.p0.data = model.p0.data.T.contiguous().T
            model.p5.data = model.p5.data.contiguous(memory_format=torch.channels_last)
        model.p4.data = model.p4.data.bfloat16()
        wrapped = engine.wrap(spec, model, optimizer_for(spec, model))
        train(wrapped, model, engine.rank, range(5))
        assert model.p0.is_contiguous() != strided
        wrapped.average_parameters()
        return {"weights": flat(model.parameters()), **wrapped.state_dict()}

    assert_same(run(strided=True), run(strided=False))


def leaves_the_random_stream_alone(spec, engine):
    model, before = Stream(), torch.get_rng_state()
    wrapped = engine.wrap(spec, model, optimizer_for(spec, model))
    train(wrapped, model, engine.rank, range(3))
    wrapped.average_parameters()
    assert torch.equal(torch.get_rng_state(), before)


def counts_bytes(engine):
    n, size = engine.size, 60_000
    message = 8 + 8 * (57 + 25) + 2 * 600  # Header; 6 low bits and 600 + 937 high bits; values.
    ring, greeting = 2 * 4 * size * (n - 1) // n, (8 + 16) * (n - 1)
    for spec, sent in {
        "none": 3 * ring,
        "fp16": 3 * ring // 2,
        "topk:warmup_steps=1": ring + 2 * message * (n - 1),
    }.items():
        model = Stream([(size,)])
        wrapped = engine.wrap(spec, model, sgd(model))
        train(wrapped, model, engine.rank, range(3))
        moved = {"bytes_sent": sent + greeting, "bytes_received": sent + greeting}
        assert wrapped.stats().items() >= {"steps": 3, "dense_bytes": 3 * ring, **moved}.items()


def ranks_that_differ_all_get_an_error(engine):
    odd = engine.rank == 1
    for spec, shapes, difference in [
        ("topk:density=0.02" if odd else "topk", [(9,)], "density=0.01.*rank 1 .*density=0.02"),
        ("liec" if odd else "none", [(9,)], "none.*rank 1 has (spec )?liec"),
        ("topk", [(9,), (4 + odd,)], r"'p1' \[4\].*rank 1 .*'p1' \[5\]"),
        ("topk", [(9,), (4,)][: 1 + odd], "nothing more, but rank 1 has parameter 'p1'"),
    ][: 2 if type(engine).__name__ == "DeepSpeed" else 4]:  # It broadcasts the model before that.
        model = Stream(shapes)
        before = flat(model.parameters())
        with pytest.raises(ConfigError, match=difference):
            train(engine.wrap(spec, model, sgd(model)), model, engine.rank, [0])
        assert torch.equal(flat(model.parameters()), before)


CASES = {
    f"{case.__name__}[{spec}]": partial(case, spec)
    for case, specs in [
        (equals_its_equations, SPECS),
        (equals_its_equations_by_block, BY_BLOCK),
        (equals_its_equations_with_sgd, WITH_SGD),
        (lossless_equals_stock_sgd, LOSSLESS),
        (drift_takes_gradients_ahead_with_any_optimizer, ["AdamW", "RMSprop"]),
        (auto_with_adam_equals_its_equations_with_the_gain, [1, 2]),
        (resumes_exactly, STATEFUL),
        (non_finite_step_leaves_no_trace, GUARDED),
        (strided_and_narrow_gradients_give_the_same_result, STATEFUL),
        (leaves_the_random_stream_alone, STATEFUL),
        (
            loses_no_gradient,
            [
                "topk:values=int8",
                "topk:two_way=true",
                "threshold:density=0.02",
                "liec:period=5",
                "drift:lead=0.5",
                "drift:lead=0,decay=1",
                "local_steps:period=3,decay=1,outer_rate=1",
                "cser:period=2",
            ],
        ),
    ]
    for spec in specs
} | {case.__name__: case for case in (counts_bytes, ranks_that_differ_all_get_an_error)}


PLAN = launch.plan(
    CASES,
    {
        ("horovod", 2): "^(?!leaves_the|loses_no)",
        (
            "horovod",
            3,
        ): "^(equals.*(topk|drift|local|liec|momentum|_residual|two_bit)"
        "|lossless|resumes.*(topk|drift|adam))",
        ("ddp", 2): launch.ALL,
        ("ddp", 3): "lead=0,|lead=0]|gain|local_steps|_residual|two_bit",
        ("deepspeed", 2): launch.ALL,
        ("deepspeed", 3): None,
    },
)


@pytest.mark.quick(r"-2-|ddp-3")
@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_contract(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)


def test_every_registered_method_is_under_contract():
    for specs in (SPECS + BY_BLOCK + WITH_SGD, STATEFUL):
        assert {parse_spec(spec).method for spec in specs} == set(METHODS) - {"auto"}
