"""Pipelines and experts, on four real ranks: two replicas of a model that is split in two."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.utils import groups
from torch import nn

from tests import launch
from tests.ds_plugins.running import (
    build,
    masters,
    train,
    weights,
)
from tests.models import assert_same, seeded

pytestmark = pytest.mark.slow

LOSSLESS = "topk:density=1,values=fp32"
CASES = {}
cases = partial(launch.register, CASES)


def across(tensor, group):
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, tensor.contiguous(), group)
    return gathered


def assert_trains_like_stock(run, rounding=1e-5, read=weights):
    """`run(entry)` gives an engine and its first weights. Return an engine of a lossy spec."""
    moves = [read(engine) - start for engine, start in map(run, (None, LOSSLESS))]
    assert (moves[1] - moves[0]).norm() < rounding * moves[0].norm()
    engine, start = run("topk:density=0.1")
    assert (read(engine) - start - moves[0]).norm() > 0.1 * moves[0].norm()
    return engine


@cases(*product((0, 2), (2, 4)))
def experts_reduce_over_the_ranks_that_hold_them(stage, expert_ranks, ranks):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.stem = nn.Linear(8, 8)
            self.moe = MoE(8, nn.Linear(8, 8), num_experts=4, ep_size=expert_ranks, use_rts=False)

        def forward(self, rank, step):
            x = torch.randn(16, 8, generator=seeded(rank, step))
            return (self.moe(self.stem(x))[0] - x).square().mean()

    def optimizer(model):
        everything = {"params": list(model.parameters()), "name": "all"}
        return torch.optim.SGD(
            split_params_into_different_moe_groups_for_optimizer(everything), 0.1
        )

    def run(entry):
        engine = build(Mixture(), entry, stage, optimizer=optimizer)
        start = weights(engine)
        train(engine, range(3))
        return engine, start

    engine = assert_trains_like_stock(run)
    for p in engine.module.parameters():
        group = groups._get_expert_data_parallel_group(p.group_name) if is_moe_param(p) else None
        first, *others = across(p.detach(), group)
        assert all(torch.equal(first, other) for other in others)


# Last, because DeepSpeed keeps a pipeline's layout for the rest of the process.
@cases((0, "fp32"), (1, "fp32"), (1, "bf16"))
def pipelines_reduce_within_each_stage(stage, dtype, ranks):
    def run(entry):
        tied = partial(TiedLayerSpec, "tied", nn.Linear, 8, 8, bias=False)
        layers = [tied(), LayerSpec(nn.Linear, 8, 30), LayerSpec(nn.Linear, 30, 8), tied()]
        options = {"partition_method": "uniform", "seed_layers": True, "loss_fn": nn.MSELoss()}
        model = PipelineModule(layers, num_stages=2, **options)
        more = {"data_types": {"grad_accum_dtype": "fp32"}, "gradient_accumulation_steps": 2}
        engine = build(model, entry, stage, dtype, **more)
        start, replica = weights(engine), engine.grid.get_data_parallel_id()
        kind = next(model.parameters()).dtype
        data = (torch.randn(2, 1, 8, generator=seeded(replica, i)).to(kind) for i in range(99))
        for _ in range(3):
            engine.train_batch(map(tuple, data))
        return engine, start

    engine = assert_trains_like_stock(run, 1e-5 if dtype == "fp32" else 2e-2, masters)
    assert_same(*across(weights(engine), engine.mpu.get_data_parallel_group()))
    ((weight, stages),) = engine.module.get_tied_weights_and_groups()
    assert_same(*across(weight.detach(), stages))


PLAN = launch.plan(CASES, {("deepspeed", 4): launch.ALL})


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
