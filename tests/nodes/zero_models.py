"""Models that DeepSpeed splits over ranks, behind one interface."""

import contextlib
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.module_inject import layers as autotp
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import ProcessTopology
from deepspeed.utils import groups
from torch import nn

import ds_plugins
from tests.ds_plugins.running import configure, synchronizer
from tests.models import assert_same, flat, seeded
from tests.nodes.jobs import launched_on

WIDTH, HIDDEN = 8, 26


@contextlib.contextmanager
def own_groups():
    """DeepSpeed keeps a model's groups for the rest of the process."""
    names = "mpu", "_TENSOR_MODEL_PARALLEL_GROUP", "_MODEL_PARALLEL_GROUP", "_DATA_PARALLEL_GROUP"
    tables = {name: {} for name in vars(groups) if name.startswith("_EXPERT_")}
    with (
        mock.patch.multiple(groups, **dict.fromkeys(names), **tables),
        mock.patch.object(autotp, "DEEPSPEED_AUTOTP_MODE", autotp.DEEPSPEED_AUTOTP_MODE),
    ):
        yield


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, 0.9)


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01)


def batch(replica, step, dtype):
    x = torch.randn(16, WIDTH, generator=seeded(replica, step)).to(dtype)
    return x, x.roll(1, 1) / 2


class Block(nn.Module):
    """AutoTP splits `up` and `down`. The other parameters are on all ranks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x, y):
        return (self.scale * self.middle(self.norm(self.stem(x))) - y).square().mean()

    def middle(self, x):
        return self.down(self.up(x).tanh())


class Sliced(Block):
    """Split by hand as Megatron does, but unevenly."""

    def __init__(self, mpu, mark=True):
        super().__init__()
        self.group, rank = mpu.get_model_parallel_group(), mpu.get_model_parallel_rank()
        own = slice(0, 10) if rank == 0 else slice(10, HIDDEN)
        for p, dim in (self.up.weight, 0), (self.up.bias, 0), (self.down.weight, 1):
            p.data = p.data.narrow(dim, own.start, own.stop - own.start).contiguous()
            p.tensor_model_parallel = mark

    def middle(self, x):
        hidden = self.up(autotp.ColumnParallel.apply(self.group, x)).tanh()
        partial_sum = nn.functional.linear(hidden, self.down.weight)
        return autotp.RowParallel.apply(self.group, partial_sum, False) + self.down.bias


class Mixture(Block):
    def __init__(self, ep_size):
        super().__init__()
        self.moe = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), ep_size * 2, ep_size, use_rts=False)
        for index, p in enumerate(filter(is_moe_param, self.parameters())):
            p.data += 0.1 * torch.randn(p.shape, generator=seeded(index, dist.get_rank() % ep_size))

    def middle(self, x):
        return super().middle(x) + self.moe(x)[0]


class GPTBigCodeBlock(nn.Module):
    """AutoTP knows it by these names. It splits the queries, but not the one key and value."""

    def __init__(self):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(WIDTH), nn.Module()
        self.attn.c_attn, self.attn.c_proj = nn.Linear(WIDTH, WIDTH + 8), nn.Linear(WIDTH, WIDTH)
        self.ln_2 = nn.LayerNorm(WIDTH)

    def forward(self, x):
        fused = self.attn.c_attn(self.ln_1(x))
        queries, (key, value) = fused[:, :-8].view(len(x), -1, 4), fused[:, None, -8:].chunk(2, 2)
        return self.ln_2(x + self.attn.c_proj(((queries * key).tanh() * value).flatten(1)))


class MultiQueryModel(nn.Module):
    config = SimpleNamespace(n_embd=WIDTH, num_attention_heads=2, num_key_value_heads=1)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.h = nn.ModuleList([GPTBigCodeBlock()])

    def forward(self, x, y):
        return (self.h[0](x) - y).square().mean()


@cache
def mpu_of_pairs(consecutive=True):
    grid = torch.arange(dist.get_world_size())
    grid = grid.view(-1, 2) if consecutive else grid.view(2, -1).T
    model, data = (dist.new_subgroups_by_enumeration(rows.tolist())[0] for rows in (grid, grid.T))
    calls = {}
    for name, group in ("model", model), ("data", data):
        calls[f"get_{name}_parallel_group"] = lambda group=group: group
        calls[f"get_{name}_parallel_rank"] = group.rank
        calls[f"get_{name}_parallel_world_size"] = group.size
    return SimpleNamespace(**calls)


def under_zero_init():
    with deepspeed.zero.Init(config_dict_or_path=configure(None, 3), dtype=torch.float32):
        return Block()


def pipeline(axes=("data", "pipe")):
    """The tied layer's weight is tied. Its bias has one name in both stages, but is not."""
    tied = partial(TiedLayerSpec, "tied", nn.Linear, WIDTH, WIDTH)
    layers = [
        tied(),
        LayerSpec(nn.Linear, WIDTH, HIDDEN),
        LayerSpec(nn.Linear, HIDDEN, WIDTH),
        tied(),
    ]
    dims = [2 if axis == "pipe" else dist.get_world_size() // 2 for axis in axes]
    options = {"partition_method": "uniform", "seed_layers": True, "loss_fn": nn.MSELoss()}
    return PipelineModule(layers, topology=ProcessTopology(list(axes), dims), **options)


_RULES = [
    {"patterns": [rf".*{name}\.weight$"], "partition_type": kind}
    for name, kind in (("up", "column"), ("down", "row"))
]
AUTOTP = {
    "autotp_size": 2,
    "partition_config": {"use_default_specs": False, "layer_specs": _RULES},
    "tp": {"tp_grain_size": 1},
}
MODELS = {
    "autotp": Block,
    "mpu": lambda: Sliced(mpu_of_pairs()),
    "experts": partial(Mixture, 2),
    "pipeline": pipeline,
}


class Split:
    """Pairs of ranks split a model. The launcher has put `host` ranks on each host."""

    def __init__(self, ranks, kind, stage, spec, optimizer=sgd, host=2, model=None, **config):
        self.ranks, self.kind, self.model = ranks, kind, (model or MODELS[kind])()
        config.setdefault("gradient_accumulation_steps", 2)
        mpu = config.pop("mpu", mpu_of_pairs() if kind == "mpu" else None)
        if kind == "autotp":
            config.setdefault("tensor_parallel", AUTOTP)

        def make(parameters):
            held = {"params": parameters, "name": "all"}
            if kind == "experts":
                return optimizer(split_params_into_different_moe_groups_for_optimizer(held))
            return optimizer([held])

        with launched_on(ranks, *[host] * (ranks.size // host)):
            self.engine = ds_plugins.initialize(
                model=self.model, optimizer=make, mpu=mpu, config=configure(spec, stage, **config)
            )[0]
        self.dtype = self.engine.get_data_types()[0]

    def train(self, steps, weight=1.0):
        """Return the last loss, as its mean over the ranks."""
        engine, count = self.engine, self.engine.gradient_accumulation_steps()
        groups.mpu = engine.mpu
        replica = engine.data_parallel_group.rank()
        for step in steps:
            batches = [batch(replica, step * count + i, self.dtype) for i in range(count)]
            batches = [(x, y * weight) for x, y in batches]
            if self.kind == "pipeline":
                loss = engine.train_batch(iter(batches))
                continue
            for each in batches:
                engine.backward(loss := engine(*each))
                engine.step()
        return torch.stack(self.ranks.gather(loss.detach().float().view(1))).mean()

    def tensors(self):
        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return {name: p.detach().clone() for name, p in self.model.named_parameters()}

    def weights(self):
        return flat(self.tensors().values())

    def state(self):
        return synchronizer(self.engine).state_dict() | {"stats": 0}

    def assert_copies_identical(self):
        """Those of all nodes, and inside a node those that are not split."""
        everyone = [None] * self.ranks.size
        dist.all_gather_object(everyone, own := self.tensors())
        for rank, other in enumerate(everyone):
            for name, p in self.model.named_parameters():
                if self.kind == "pipeline":
                    is_shared = name == "tied_modules.tied.weight"
                else:
                    is_shared = not (is_moe_param(p) or getattr(p, "tensor_model_parallel", False))
                if is_shared or rank % 2 == self.ranks.rank % 2:
                    assert own[name].isfinite().all()
                    assert_same({name: other[name]}, {name: own[name]})
