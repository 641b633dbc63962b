"""Training over nodes under DeepSpeed, at each ZeRO stage."""

import math

import deepspeed
import pytest
import torch
from torch.utils.data import TensorDataset

import ds_plugins
from slimgrad import ConfigError
from tests.ds_plugins.running import configure, masters
from tests.launch import plan, register
from tests.models import adam, assert_same, flat
from tests.nodes import common
from tests.nodes.common import LOSSLESS, LOSSY, assert_equals_stock
from tests.nodes.jobs import Real, Streamed, assert_one_model, launched_on, logged, start

CASES = {}
KINDS = [(f"zero{stage}",) for stage in range(4)]
BOTH = LOSSLESS["topk"], LOSSLESS["drift"]
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
WIDE = {"dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}}

for each in common.CASES:
    register(CASES, *KINDS)(each)


def plain_adam(model):
    return adam(model, eps=0.01)  # So that the step depends on how the gradient was clipped.


def grouped(model):
    by_rank = [
        [p for name, p in model.named_parameters() if kind in name] for kind in ("weight", "bias")
    ]
    return torch.optim.SGD([{"params": by_rank[0]}, {"params": by_rank[1], "lr": 0.1}], 0.05, 0.9)


@register(CASES, *KINDS[1:])
def options_of_zero_equal_stock(kind, ranks):
    options = {
        "zero1": {"round_robin_gradients": True, "contiguous_gradients": False},
        "zero2": {"overlap_comm": True, "parameter_alignment": True},
        "zero3": {
            "sub_group_size": 100,
            "reduce_scatter": False,
            "offload_param": {"device": "cpu"},
        }
        | OFFLOAD,
    }[kind]
    assert_equals_stock(kind, ranks, BOTH, optimizer=grouped, zero=options)
    assert_equals_stock(kind, ranks, BOTH[:1], zero=OFFLOAD, clip=0.05, accumulate=2)


@register(CASES, ("zero1", WIDE), ("zero2", {"zero": OFFLOAD}), ("zero3", {"zero": OFFLOAD}))
def the_warm_up_clips_by_the_norm_of_the_mean(kind, options, ranks):
    tolerance, spec = 0.004 if "dtype" in options else 2e-6, "auto:warmup_steps=4"
    assert_equals_stock(kind, ranks, [spec], tolerance, optimizer=plain_adam, clip=0.5, **options)


@register(CASES, *KINDS)
def bf16_is_close_to_stock(kind, ranks):
    assert_equals_stock(kind, ranks, BOTH, 0.01, dtype="bf16")
    if kind != "zero0":
        assert_equals_stock(kind, ranks, BOTH[1:], 0.01, accumulate=2, **WIDE)
        assert_equals_stock(kind, ranks, BOTH[:1], 0.005, clip=0.5, **WIDE)


@register(CASES, *KINDS)
def auto_moves_master_copies_as_it_moves_fp32_weights(kind, ranks):
    moves = []
    for dtype in "fp32", "bf16":
        job = start(kind, ranks, "auto", model=Streamed, optimizer=adam, dtype=dtype)
        if (kind, dtype) == ("zero0", "fp32"):  # As DeepSpeed does in bf16, to make Adam's state.
            for p in job.model.parameters():
                p.grad = torch.zeros_like(p)
            job.engine.basic_optimizer.step()
        before = masters(job.engine)
        job.train(range(3))
        moves.append(masters(job.engine) - before)
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[0].norm()


@register(CASES, ("zero1", {}), ("zero2", OFFLOAD), ("zero3", {}), ("zero3", OFFLOAD))
def an_overflow_in_one_node_lowers_every_loss_scale(kind, zero, ranks):
    fp16 = {"enabled": True, "initial_scale_power": 6, "hysteresis": 1, "loss_scale_window": 2}
    histories = []
    for spec in (None, *BOTH):
        job = start(
            kind,
            ranks,
            spec and spec.split(",exclude")[0],
            model=Streamed,
            dtype="fp16",
            fp16=fp16,
            zero=zero,
        )
        history = []
        for step in range(6):
            job.train([step], poison=math.inf if (step, ranks.rank) == (2, 3) else 1.0)
            history.append((job.engine.was_step_applied(), job.engine.optimizer.loss_scale))
        histories.append((history, job.engine.skipped_steps, masters(job.engine)))
        assert_one_model(job)
    for history, skipped, weights in histories[1:]:
        assert (history, skipped) == histories[0][:2]
        assert skipped == 1
        torch.testing.assert_close(weights, histories[0][2], rtol=0, atol=0.005)


@register(CASES, *KINDS[2:])
def a_norm_that_overflows_in_one_node_skips_the_step_everywhere(kind, ranks):
    job = start(kind, ranks, LOSSY["drift"], model=Streamed, clip=1.0)
    job.train([0], poison=1e30 if ranks.rank == 3 else 1.0)
    assert not job.engine.was_step_applied()
    job.train([1])
    assert_one_model(job)


@register(CASES, *KINDS)
def the_script_sees_one_job(kind, ranks):
    model = Real()
    first = flat(model.parameters())
    for p in model.parameters():
        p.data += ranks.rank
    config = configure("auto:node_size=2", int(kind[-1]), train_batch_size=6 * ranks.size)
    config["train_micro_batch_size_per_gpu"] = 2
    data = TensorDataset(torch.arange(2 * ranks.size))
    engine, _, batches, _ = ds_plugins.initialize(
        model=model, optimizer=adam(model), training_data=data, config=config
    )
    assert (engine.gradient_accumulation_steps(), engine.dp_world_size) == (3, ranks.size)
    assert deepspeed.utils.groups._get_data_parallel_rank() == ranks.rank
    seen = torch.cat(ranks.gather(next(iter(batches))[0]))
    assert sorted(seen.tolist()) == list(range(2 * ranks.size))
    assert_same(masters(engine), first)
    for step in range(3):
        engine.backward(engine(ranks.rank, step))
        engine.step()
    assert engine.global_samples == 6 * ranks.size


@register(CASES, *KINDS[2:])
def nodes_meet_in_the_optimizers_own_step_too(kind, ranks):
    job = start(kind, ranks, LOSSY["drift"])
    job.engine.step = job.engine.optimizer.step
    job.train(range(2))
    assert job.stats()["steps"] == 2
    assert_one_model(job)


def _under_zero_init():
    """As Transformers loads a model: only rank 0 has its weights."""
    loaded = Real().state_dict()
    with deepspeed.zero.Init(config_dict_or_path=configure(None, 3), dtype=torch.float32):
        model = Real()
    model.norm.requires_grad_(False)
    for name, p in model.named_parameters():
        with deepspeed.zero.GatheredParameters(p, modifier_rank=0):
            p.data.copy_(loaded[name] * (torch.distributed.get_rank() == 0))
    return model


@register(CASES)
def zero_init_is_partitioned_anew(ranks):
    assert_equals_stock("zero3", ranks, BOTH, model=_under_zero_init)
    job = start("zero3", ranks, "auto", model=_under_zero_init)
    assert {len(p.ds_tensor) for p in job.model.branch.parameters()} == {200, 10}
    with deepspeed.zero.GatheredParameters(job.model.norm.parameters(), modifier_rank=3):
        job.model.norm.bias.data.fill_(ranks.rank)
    with deepspeed.zero.GatheredParameters(job.model.norm.bias):
        assert job.model.norm.bias.tolist() == [3] * 20
    whole = job.engine._zero3_consolidated_16bit_state_dict()
    weights = job.weights()
    if ranks.rank == 0:
        assert_same(flat(whole.values()), weights)


@register(CASES)
def auto_keeps_working_where_nodes_cannot(ranks):
    for keys in ("weights=sign", "hold_gradients=false", "residual=bf16"):
        with launched_on(ranks, *[2] * (ranks.size // 2)), logged() as lines:
            job = start("zero2", ranks, f"auto:{keys}", None, optimizer=adam)
        job.train(range(2))
        assert job.state()["node_size"] == 1
        assert ranks.rank or any(f"cannot with {keys}" in line for line in lines)
    with pytest.raises(ConfigError, match="node_size=2 cannot be used with weights=sign"):
        start("zero2", ranks, "topk:weights=sign")


_LAUNCHES = common.on_four_or_six(
    "deepspeed", "follows.*zero[23]|clipping.*zero1|other_nodes|zero_init"
)
# These hardly depend on the stage, or stage 2 shares their code.
_ALIKE = "(auto_takes|one_node|what_cannot|each_shard|ranks_keep).*zero1|one_node.*zero[03]"
_LAUNCHES["deepspeed", 4] += f"(?!{_ALIKE})"
PLAN = plan(CASES, _LAUNCHES)
