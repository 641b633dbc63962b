"""Each ZeRO stage and precision, on real ranks."""

from contextlib import nullcontext
from functools import partial
from itertools import product

import deepspeed.ops.adam
import pytest
import torch
from deepspeed.utils import safe_get_full_grad

import ds_plugins
from slimgrad import parse_spec
from slimgrad.diagnostics.meter import COUNTERS, ring_bytes
from tests import launch
from tests.contract import blockwise, equations
from tests.ds_plugins.running import (
    SHAPES,
    Real,
    Streamed,
    assert_replicas_identical,
    build,
    masters,
    shared_folder,
    state,
    synchronizer,
    train,
    weights,
)
from tests.engines import OverTransport
from tests.models import assert_same, flat, sgd, unscaled
from tests.models import train as train_plainly

LOSSLESS = "topk:density=1,values=fp32,bucket_size=200"
STAGES = (0, 1, 2, 3)
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
WIDE = {"data_types": {"grad_accum_dtype": "fp32"}}
ADAM = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-2, "torch_adam": True}}
FP16 = {
    "fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2, "hysteresis": 1}
}
CASES = {}
cases = partial(launch.register, CASES)


@cases(
    *((stage, dtype, {}) for stage, dtype in product(STAGES, ("fp32", "bf16"))),
    *((stage, "fp16", FP16) for stage in STAGES),
    *((s, "fp32", {"gradient_accumulation_steps": 3, "gradient_clipping": 0.3}) for s in STAGES),
    *((s, "fp32", {"optimizer": ADAM, "zero": {"overlap_comm": True}}) for s in STAGES),
    *((s, "fp32", {"zero": OFFLOAD, "gradient_accumulation_steps": 2}) for s in (1, 2, 3)),
    *((s, "fp32", {"zero": {"contiguous_gradients": False}}) for s in (1, 2, 3)),
    *((s, "fp32", {"zero": {"reduce_scatter": False}}) for s in (2, 3)),
    *((s, "bf16", {**WIDE, "gradient_accumulation_steps": 2}) for s in (1, 2, 3)),
    *((s, "bf16", {**WIDE, "zero": OFFLOAD}) for s in (1, 2)),
    (2, "bf16", {**WIDE, "zero": {"contiguous_gradients": False}}),
    (3, "fp32", {"zero": {"offload_param": {"device": "cpu"}, **OFFLOAD}}),
    (2, "fp32", {"zero": {"round_robin_gradients": True, **OFFLOAD}}),
)
def lossless_equals_stock(stage, dtype, more, ranks):
    start, moves = flat(Real().parameters()), []
    for entry in (None, LOSSLESS):
        engine = build(Real(), entry, stage, dtype, **more)
        train(engine, range(4 * engine.gradient_accumulation_steps()))
        moves.append(masters(engine) - start)
    assert ds_plugins.stats(engine)["steps"] == 4
    # Stock rounds each partial sum to the gradient's type, and slimgrad only the result.
    rounding = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}[dtype]
    assert (moves[1] - moves[0]).norm() < rounding * moves[0].norm()
    assert_replicas_identical(ranks, engine)


@cases(*product((2, 3), ("fp16", "none", "threshold:threshold=1e-30,values=fp32")))
def other_ways_of_sending_everything_equal_stock(stage, entry, ranks):
    results = []
    for given in (None, entry):
        train(engine := build(Real(), given, stage), range(3))
        results.append(weights(engine))
    torch.testing.assert_close(*results, rtol=0, atol=1e-3 if entry == "fp16" else 1e-6)


def owners_of(engine, ranks):
    """Which rank updates each entry, as DeepSpeed itself lays the parameters out."""
    parameters = list(engine.module.parameters())
    if engine.zero_optimization_stage() == 0:
        return torch.zeros(len(weights(engine)))
    if engine.zero_optimization_stage() == 3:
        return flat(torch.arange(p.ds_numel) // p.ds_tensor.numel() for p in parameters)
    partition = engine.optimizer.bit16_groups_flat[0].numel() // ranks.size
    return flat((torch.arange(p.numel()) + p.storage_offset()) // partition for p in parameters)


@cases(
    *product(STAGES, ["fp32", "bf16"], ["topk:density=0.05"]),
    *product(STAGES, ["fp32"], ["threshold:threshold=3", "momentum_delta:density=0.1,values=fp32"]),
    (2, "fp32", "momentum_delta:density=0.2,values=fp32,predictor=estk"),
    (3, "fp32", "momentum_delta:density=0.1,values=fp32,predictor=linear"),
    (0, "fp32", "liec:values=fp32,period=3"),
    (0, "fp32", "drift:density=0.1,values=fp32"),
    # Steps from bf16 gradients tie, and the last bit of a weight would decide which is picked.
    (0, "bf16", "drift:density=1,values=fp32,momentum=keep"),
    (0, "fp32", "cser:period=3,values=fp32"),
    (0, "fp32", "signsgd"),
    (2, "fp32", "topk:values=sign,density=0.1,momentum=0.5"),
    *product((0, 2, 3), ["fp32"], ["co3"]),
    (0, "fp32", "topk:values=fp32,two_way=true"),
)
def lossy_equals_its_equations(stage, dtype, text, ranks):
    """Each owner's slice is a bucket of its own."""
    kind = {"fp32": torch.float32, "bf16": torch.bfloat16}[dtype]
    plain, steps = Streamed().to(kind), 6
    engine = build(Streamed(), text, stage, dtype)
    start, owners = flat(plain.parameters()), owners_of(engine, ranks)
    sizes = [p.numel() for p in plain.parameters()][::-1]
    expected = torch.empty_like(start)
    for mask in (owners == owner for owner in owners.unique()):
        gradients = [
            [flat(plain.gradients(rank, step)).to(kind).float()[mask] for rank in range(ranks.size)]
            for step in range(steps)
        ]
        cuts = [int(part.sum()) for part in mask.split(sizes)]
        spec, rates = parse_spec(text), [0.05] * steps
        replicas = equations.simulate(spec, cuts, start[mask], gradients, rates, 0.9, kind)
        expected[mask] = replicas[ranks.rank]
    with nullcontext() if dtype == "fp32" else unscaled():
        train(engine, range(steps))
    torch.testing.assert_close(masters(engine), expected, rtol=0, atol=1e-5)


@cases(("fp32",), ("bf16",))
def drift_with_adam_shares_the_weights_and_finds_the_second_moments(dtype, ranks):
    """Rank 0's gradient for one tensor is 100 times the others'. In bf16, Adam has masters."""
    engine = build(Streamed(), "drift:lead=0", 0, dtype, optimizer=ADAM)
    for step in range(3):
        train(engine, [step], poison=1 if ranks.rank else 100)
        assert_replicas_identical(ranks, engine)
        assert_same(weights(engine), masters(engine).to(engine.module.p0.dtype).float())
    gains = state(engine)["scalars"]
    expected = ranks.size**0.5 / (100 if ranks.rank else 1)
    assert gains["gain.p2"] == pytest.approx(expected, rel=0.25)
    assert gains["gain.p0"] == pytest.approx(1, rel=0.1)


@cases(
    *(("torch", dtype, True) for dtype in ("fp32", "bf16", "fp16")),
    *product(("FusedAdam", "DeepSpeedCPUAdam"), ["fp32"], (True, False)),
    ("FusedAdam", "bf16", True),
)
def auto_follows_its_equations_with_each_adam(kind, dtype, decoupled, ranks):
    """In 16 bits, Adam has master copies: one for each tensor, or one for all if it is fused."""
    settings = blockwise.Adam([0.01] * 6, coupled=not decoupled)
    options = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.1}

    def optimizer(model):
        if kind == "torch":
            return torch.optim.AdamW(model.parameters(), **options)
        launch.keep_alive(300)  # DeepSpeed compiles these when they are first used.
        mode = {"adam_w_mode" if kind == "FusedAdam" else "adamw_mode": decoupled}
        return getattr(deepspeed.ops.adam, kind)(model.parameters(), **options, **mode)

    more = {"fp16": {"enabled": True, "loss_scale": 1}} if dtype == "fp16" else {}
    engine = build(Streamed(), "auto:outer_rate=2", 0, dtype, optimizer=optimizer, **more)
    narrow, spec = engine.module.p0.dtype, synchronizer(engine).method.spec
    assert spec.method == "adam_residual"
    gradients = [
        [flat(Streamed().gradients(rank, step)).to(narrow).float() for rank in range(ranks.size)]
        for step in range(6)
    ]
    for held in engine.basic_optimizer.state.values():  # In 16 bits, DeepSpeed starts with a step.
        held["step"] *= 0
    own = [p.weights for p in synchronizer(engine).context.trained]
    expected = blockwise.simulate(spec, SHAPES[::-1], flat(own), gradients, settings)
    with nullcontext() if dtype == "fp32" else unscaled():
        train(engine, range(6))
    found = flat(own)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert_same(weights(engine), found.to(narrow).float())
    assert_replicas_identical(ranks, engine)


@cases(*product((1, 2, 3)))
def a_parameter_that_is_frozen_in_mid_run_gets_nothing_from_the_residual(stage, ranks):
    engine = build(Real(), "topk", stage, optimizer=partial(sgd, momentum=0))
    train(engine, range(4))
    engine.module.head.requires_grad_(False)
    before, size = weights(engine), 3 * 20 + 3
    train(engine, range(4, 12))
    assert_same(weights(engine)[:size], before[:size])
    assert (weights(engine) != before).any()


@cases(*product((1, 2, 3)))
def under_zero_the_owner_counts_signsgds_votes(stage, ranks):
    engine, model = build(Streamed(), "signsgd", stage), Streamed()
    votes = torch.stack([flat(model.gradients(rank, 0)).sign() for rank in range(ranks.size)])
    own = votes.gather(0, owners_of(engine, ranks).long()[None])[0]
    train(engine, [0])
    expected = flat(model.parameters()) - 0.05 * (votes.sum(0) + own / 2).sign()
    torch.testing.assert_close(weights(engine), expected)


@cases(
    *product(["drift", "topk:density=0.05", "liec:period=3", "threshold", "momentum_delta", "fp16"])
)
def stage_0_equals_the_other_engines(spec, ranks):
    """The contract suite holds this plain adapter and Horovod to the same equations."""
    train(engine := build(Streamed(), spec, 0), range(7))
    model = Streamed()
    wrapped = OverTransport.wrap(ranks, spec, model, sgd(model))
    train_plainly(wrapped, model, ranks.rank, range(7))
    assert_same(weights(engine), flat(model.parameters()))
    engine.eval()
    wrapped.average_parameters()
    assert_same(weights(engine), flat(model.parameters()))


@cases(
    *product(STAGES, ("fp32", "bf16"), ["topk:density=0.05,exclude=p1"]),
    (0, "bf16", "liec:period=4"),
    (0, "bf16", "drift"),
    (0, "bf16", "drift:lead=0"),
    (2, "fp32", "auto:hold_gradients=false"),
    (3, "fp32", "signsgd"),
    (1, "bf16", "threshold:residual=bf16,weights=sign"),
    (2, "fp32", "topk:weights=topk,hold_gradients=false"),
    (3, "fp32", "momentum_delta:predictor=estk"),
)
def resumes_exactly(stage, dtype, entry, ranks):
    with shared_folder() as folder:
        train(first := build(Streamed(), entry, stage, dtype), range(3))
        first.save_checkpoint(folder)
        train(first, range(3, 8))
        (second := build(Streamed(), entry, stage, dtype)).load_checkpoint(folder)
        train(second, range(3, 8))
    assert_same(weights(second), weights(first))
    assert_same(masters(second), masters(first))
    assert_same(state(second), state(first))


@cases(
    *product(STAGES, ("fp32", "bf16", "fp16"), ["topk:density=0.05"], [{}]),
    (0, "bf16", "liec:period=2", {}),
    (0, "fp16", "drift", {}),
    (0, "fp16", "drift:lead=0", {}),
    (1, "fp32", "co3", {}),
    (1, "bf16", "topk:weights=sign", WIDE),
    (2, "fp32", "momentum_delta:weights=sign", {"zero": OFFLOAD}),
    (3, "fp32", "threshold", {"zero": OFFLOAD}),
)
def an_overflow_on_one_rank_skips_the_step_on_all(stage, dtype, entry, more, ranks):
    if dtype == "fp16":
        # The scale may only fall: DeepSpeed unscales a step on which it grows by the new value.
        # At stage 0 it divides by a scale that it never applied, so there the scale is fixed.
        scaling = {"initial_scale_power": 6, "hysteresis": 1} if stage else {"loss_scale": 8}
        more = {"fp16": {"enabled": True, **scaling}}

    def run(poisoned):
        engine = build(Streamed(), entry, stage, dtype, **more)
        for step in range(4):
            if poisoned and step in (0, 2):
                train(engine, [99], poison=torch.inf if ranks.rank == 1 else 1.0)
                assert not engine.was_step_applied()
            train(engine, [step])
            assert engine.was_step_applied()
        assert engine.skipped_steps == 2 * poisoned
        return {"weights": weights(engine), "masters": masters(engine), **state(engine)}

    # In fp16 the two runs come to have different loss scales, which must not show.
    assert_same(run(poisoned=True), run(poisoned=False))


@cases((2,))
def a_residual_too_large_for_fp16_lowers_the_scale_and_is_not_lost(stage, ranks):
    fp16 = {"enabled": True, "initial_scale_power": 12, "hysteresis": 1}
    engine = build(Streamed(), "topk:density=0.01", stage, "fp16", fp16=fp16)
    train(engine, range(12))
    assert engine.skipped_steps > 0
    assert ds_plugins.stats(engine)["steps"] == 12 - engine.skipped_steps


@cases(*product(STAGES, ["topk"]), *product((2, 3), ["topk:hold_gradients=false"]))
def accumulation_sends_one_steps_bytes(stage, entry, ranks):
    sent = []
    for micro_steps in (1, 3):
        zero = {"stage3_param_persistence_threshold": 10**6}  # No gathers for each micro-step.
        engine = build(Real(), entry, stage, zero=zero, gradient_accumulation_steps=micro_steps)
        train(engine, range(2 * micro_steps))
        before = ds_plugins.stats(engine)
        train(engine, range(micro_steps))
        sent.append({key: ds_plugins.stats(engine)[key] - before[key] for key in COUNTERS})
    stock = [each.pop("dense_bytes") for each in sent]
    assert sent[0] == sent[1]
    assert sent[0]["steps"] == 1
    # From stage 2 on, stock reduces in every micro-step.
    reduction = ring_bytes(4 * len(weights(engine)), ranks.size)
    assert stock[1] - stock[0] == pytest.approx(2 * reduction * (stage > 1), abs=8)


@cases(*product((1, 2, 3)))
def with_overlap_buckets_leave_during_backward_and_no_result_changes(stage, ranks):
    results = []
    for overlap in (False, True):
        zero = {
            "overlap_comm": overlap,
            "reduce_bucket_size": 50,
            "stage3_max_reuse_distance": 10**9,
        }
        engine = build(
            Real(), "topk:bucket_size=100", stage, zero=zero, gradient_accumulation_steps=2
        )
        train(engine, range(3))
        driver, seen = synchronizer(engine).step.driver, []
        engine.module.conv.weight.register_hook(lambda _, d=driver, s=seen: s.append(len(d._works)))
        train(engine, range(3, 6))
        assert [count > 0 for count in seen] == [overlap, False, overlap]
        results.append({"weights": weights(engine), **state(engine)})
    assert_same(*results)


@cases(*product((2, 3)))
def not_holding_gradients_changes_only_rounding(stage, ranks):
    results = []
    for hold in (True, False):
        entry = f"topk:density=0.05,values=fp32,exclude=p2,warmup_steps=1,hold_gradients={hold}"
        engine = build(Streamed(), entry, stage, gradient_accumulation_steps=2)
        train(engine, range(9))
        assert len(engine.slimgrad_plugin._backend.held._sums) == (4 if hold else 1)
        train(engine, [9])
        results.append(weights(engine))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)
    train(engine, range(2), poison=torch.nan if ranks.rank == 1 else 1.0)
    assert_same(weights(engine), results[1])
    assert all(e.isfinite().all() for e in state(engine)["state"]["residual"].values())


@cases(*product((0, 2)))
def a_bf16_residual_is_the_fp32_one_rounded(stage, ranks):
    residuals = []
    for kind in ("fp32", "bf16"):
        train(engine := build(Streamed(), f"topk:residual={kind},bucket_size=200", stage), [0])
        residuals.append(flat(state(engine)["state"]["residual"].values()))
    assert_same(residuals[1], residuals[0].bfloat16().float())
    held = synchronizer(engine).context.store.whole["residual"]
    assert {tensor.dtype for tensor in held.values()} == {torch.bfloat16}


@cases(*product((0, 1, 2)))
def a_branch_may_be_unused_on_some_ranks_and_micro_steps(stage, ranks):
    engine, plain = build(Real(), LOSSLESS, stage, gradient_accumulation_steps=2), Real()
    optimizer = sgd(plain)
    for step in range(6):
        used = [step % 2 == 0 and (rank + step // 2) % 2 == 0 for rank in range(ranks.size)]
        (sum(plain(r, step, used[r]) for r in range(ranks.size)) / ranks.size / 2).backward()
        train(engine, [step], branch=used[ranks.rank])
        if step % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    torch.testing.assert_close(weights(engine), flat(plain.parameters()), rtol=0, atol=1e-6)


@cases(*product((1, 2, 3)))
def gradients_can_be_read_between_backward_and_step(stage, ranks):
    engine = build(Streamed(), LOSSLESS, stage)
    engine.backward(engine(ranks.rank, 0))
    expected = equations.mean([Streamed().gradients(rank, 0)[0] for rank in range(ranks.size)])
    torch.testing.assert_close(safe_get_full_grad(engine.module.p0), expected)


@cases(*product((1, 2), ("fp32", "bf16"), ("sign", "topk"), [{}]), (1, "bf16", "sign", WIDE))
def compressed_weights_follow_their_equations(stage, dtype, codec, more, ranks):
    engine = build(Streamed(), f"topk:weights={codec}", stage, dtype, **more)
    spec = parse_spec("liec:block=128" if codec == "sign" else "topk:density=0.02")
    (group,) = engine.slimgrad_plugin._backend.partitions()
    for step in range(4):
        shared = [part.detach().clone() for part in group.shared]
        train(engine, [step])
        expected = [
            (old + equations.compress(master - old, spec, [0, len(old)])).to(old.dtype)
            for old, master in zip(shared, ranks.gather(group.master), strict=True)
        ]
        assert_same(torch.cat(group.shared)[: group.size], torch.cat(expected)[: group.size])
    assert_replicas_identical(ranks, engine)


PLAN = launch.plan(
    CASES,
    {
        ("deepspeed", 2): launch.ALL,
        (
            "deepspeed",
            3,
        ): r"^(lossless|an_overflow).*{}\]|^lossy.*topk|^resumes|^auto_follows.*torch",
    },
)


@pytest.mark.quick(r"deepspeed-2-(?!.*(Fused|CPU)Adam)")
@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
