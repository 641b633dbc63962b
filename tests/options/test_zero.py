"""Each option of DeepSpeed's ZeRO section equals stock under a lossless spec, or is refused."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import get_args
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import BaseModel

import ds_plugins
from ds_plugins.config import read_entry
from ds_plugins.support import check_config
from slimgrad import ConfigError
from tests import launch
from tests.ds_plugins.running import (
    assert_replicas_identical,
    build,
    configure,
    shared_folder,
    train,
    weights,
)
from tests.models import assert_same, flat
from tests.options.sweep import (
    GRADIENTS,
    STEPS,
    UPDATES,
    Model,
    Untried,
    assert_counted,
    assert_listed,
    assert_moved_alike,
    grouped,
    over,
    plan,
)

pytestmark = pytest.mark.slow

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
PARAMETERS = {"offload_param": {"device": "cpu"}}
WIDE = {"dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}}
WHOLE_WEIGHTS = "weights=topk,weight_density=1"  # Rounded to bf16, which the next step makes up.


@dataclass(frozen=True)
class Row:
    """A value that is not the default, and the stages at which it acts."""

    value: object
    stages: tuple
    beside: dict = field(default_factory=dict)  # In the ZeRO section.
    config: dict = field(default_factory=dict)  # Outside it.
    weights: bool = False  # It touches the path that `weights=` replaces.
    saves: bool = False  # It touches checkpoints.
    zero_init: bool = False


@dataclass(frozen=True)
class Refused:
    values: tuple


NVME = Untried("it acts only with device=nvme, which is refused")
ALIGNED = {"parameter_alignment": True}
TABLE = {
    "stage": [Row(None, (0, 1, 2, 3), weights=True, saves=True)],
    "contiguous_gradients": [Row(False, (1, 2, 3)), Row(False, (1, 2), {"overlap_comm": True})],
    "reduce_scatter": [Row(False, (1, 2, 3)), Row(False, (2,), config=WIDE)],
    "reduce_bucket_size": [Row(7, (1, 2, 3)), Row(10**5, (2, 3))],
    "use_multi_rank_bucket_allreduce": [Row(False, (1, 2))],
    "allgather_partitions": [Row(False, (2,), weights=True)],
    "allgather_bucket_size": [Row(50, (2,), weights=True)],
    "overlap_comm": [Row(True, (1, 2)), Row(False, (3,))],
    "compute_grad_norm": [Row(False, (1, 2), weights=True)],
    "retain_gpu_grad_partition_until_step": [Row(True, (1, 2), OFFLOAD, WIDE)],
    "load_from_fp32_weights": [Row(False, (2, 3), weights=True, saves=True)],
    "elastic_checkpoint": [
        Row(True, (1, 2), weights=True, saves=True),
        Row(True, (2,), ALIGNED, weights=True, saves=True),
    ],
    "sub_group_size": [Row(50, (3,), saves=True), Row(50, (3,), OFFLOAD)],
    "cpu_offload": [Row(True, (1, 2, 3), weights=True)],
    "cpu_offload_param": [Row(True, (3,))],
    "cpu_offload_use_pin_memory": [Row(True, (2,), OFFLOAD)],
    "prefetch_bucket_size": [Row(0, (3,))],
    "param_persistence_threshold": [Row(0, (3,)), Row(10**5, (3,))],
    "model_persistence_threshold": [Row(20, (3,), {"param_persistence_threshold": 10**5})],
    "max_live_parameters": [Row(0, (3,))],
    "max_reuse_distance": [Row(0, (3,))],
    "gather_16bit_weights_on_model_save": [Row(True, (3,), saves=True)],
    "stage3_gather_fp16_weights_on_model_save": [Row(True, (3,), saves=True)],
    "module_granularity_threshold": [Row(60, (3,))],
    "use_all_reduce_for_fetch_params": [Row(True, (3,)), Row(True, (3,), zero_init=True)],
    "allgather_sequential": [Row(True, (3,))],
    "ignore_unused_parameters": [Row(False, (2,), OFFLOAD)],
    "legacy_stage1": Untried("stock raises"),
    "round_robin_gradients": [
        Row(True, (1, 2), weights=True, saves=True),
        Row(True, (2,), ALIGNED | OFFLOAD, weights=True, saves=True),
    ],
    "parameter_alignment": [
        Row(True, (1, 2), weights=True, saves=True),
        Row(True, (1, 2), config=WIDE, weights=True),
    ],
    "zero_hpz_partition_size": Refused((2,)),
    "zero_quantized_weights": Refused((True,)),
    "zero_quantized_gradients": Refused((True,)),
    "zero_quantized_nontrainable_weights": Untried(
        "stock needs a GPU. It acts on frozen parameters alone, which slimgrad never touches"
    ),
    "zenflow": Refused(({}, {"topk_ratio": 0.1})),
    "reflow": Refused(({},)),
    "memory_efficient_linear": [Row(False, (3,), zero_init=True)],
    "pipeline_loading_checkpoint": [Row(True, (3,), saves=True)],
    "override_module_apply": [Row(False, (3,), zero_init=True)],
    "log_trace_cache_warnings": [Row(True, (3,))],
    "enable_sanity_checks": [Row(True, (3,), saves=True), Row(True, (3,), zero_init=True)],
    "save_muon_momentum_buffer_in_memory": [Row(True, (3,))],
    "leaf_module.classes": [Row(["Block"], (3,))],
    "leaf_module.names": [Row(["block", "frozen"], (3,))],
    "leaf_module.name_suffixes": [Row(["branch"], (3,))],
    "offload_param.device": [
        Row("cpu", (3,), saves=True),
        Row("cpu", (3,), OFFLOAD, zero_init=True),
    ],
    "offload_param.pin_memory": [Row(False, (3,), PARAMETERS | OFFLOAD)],
    "offload_param.nvme_path": NVME,
    "offload_param.buffer_count": NVME,
    "offload_param.buffer_size": NVME,
    "offload_param.max_in_cpu": NVME,
    "offload_optimizer.device": [
        Row("cpu", (1, 2, 3), weights=True, saves=True),
        Row("none", (2,)),
    ],
    "offload_optimizer.pin_memory": [Row(False, (2, 3), OFFLOAD, weights=True)],
    "offload_optimizer.nvme_path": NVME,
    "offload_optimizer.buffer_count": NVME,
    "offload_optimizer.pipeline_read": NVME,
    "offload_optimizer.pipeline_write": NVME,
    "offload_optimizer.fast_init": NVME,
    "offload_optimizer.ratio": Refused((0.5, 0, 0.0)),
    "offload_optimizer.super_offload": Refused((True,)),
    "offload_optimizer.cpuadam_cores_perc": Untried("it acts only with super_offload"),
}
REFUSED = [
    *((path, v) for path, rows in TABLE.items() if isinstance(rows, Refused) for v in rows.values),
    ("offload_optimizer.device", "nvme"),
    ("offload_param.device", "nvme"),
]


def options_of(section, prefix=""):
    for name, about in section.model_fields.items():
        kinds = (about.annotation, *get_args(about.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        if inner and name not in TABLE:
            yield from options_of(inner[0], f"{prefix}{name}.")
        else:
            yield prefix + name


OPTIONS = list(options_of(DeepSpeedZeroConfig))


def section(path, value, beside=None):
    zero, (name, _, inner) = dict(beside or {}), path.partition(".")
    if path != "stage":
        zero[name] = {**zero.get(name, {}), inner: value} if inner else value
    fields = DeepSpeedZeroConfig.model_fields
    return {getattr(fields.get(key), "alias", None) or key: zero[key] for key in zero}


def test_every_option_is_listed():
    assert_listed(OPTIONS, TABLE)


@pytest.mark.parametrize(("path", "value"), REFUSED)
def test_a_refusal_names_the_option_before_an_engine_is_built(path, value):
    config = configure("topk", 3, zero=section(path, value))
    with pytest.raises(ConfigError, match=rf"zero_optimization\.{path}=.*Remove"):
        ds_plugins.initialize(model=None, config=config)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        *((path, "auto") for path in dict(REFUSED)),
        *((path, None) for path in ("zenflow", "reflow", "offload_param")),
        ("zero_hpz_partition_size", 0),
        ("zero_hpz_partition_size", 1),
        ("zero_quantized_weights", False),
        ("offload_optimizer.ratio", 1.0),
    ],
)
def test_an_option_that_is_off_is_not_refused(path, value):
    config = configure("topk", 3, zero=section(path, value))
    check_config(config, *read_entry(config))


@pytest.mark.parametrize(("zero", "stage"), [(True, 1), (False, 0), ({"stage": "auto"}, 0)])
def test_the_stage_is_read_as_deepspeed_reads_it(zero, stage):
    config = {"zero_optimization": zero, "compressed_communication": "topk:hold_gradients=false"}
    with pytest.raises(ConfigError, match=f"at ZeRO stage {stage}"):
        check_config(config, *read_entry(config))


REDUCTIONS = "all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "all_to_all_single"
GATHERS = "all_gather", "all_gather_into_tensor"


@contextmanager
def dense_traffic(names, node_size):
    """List DeepSpeed's own collectives that leave a node with more than a few numbers."""
    backend, seen = deepspeed.comm.comm.cdb, []

    def spy(name, stock, *args, **kwargs):
        given = [*args, *kwargs.values()]
        group = next((each for each in given if isinstance(each, dist.ProcessGroup)), None)
        large = any(torch.is_tensor(t) and t.is_floating_point() and t.numel() > 8 for t in given)
        if large and dist.get_world_size(group) > node_size:
            seen.append(name)
        return stock(*args, **kwargs)

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(
                mock.patch.object(backend, name, partial(spy, name, getattr(backend, name)))
            )
        yield seen


def start(entry, stage, zero, row):
    if row.zero_init:
        loaded, config = Model().state_dict(), configure(None, 3, zero=zero)
        with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
            model = Model()
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            for name, p in model.named_parameters():
                p.data.copy_(loaded[name])
    else:
        model = Model()
    more = {"gradient_accumulation_steps": 2, **row.config}
    optimizer = counting if zero.get("elastic_checkpoint") else grouped
    return build(model, entry, stage, optimizer=optimizer, zero=zero, **more)


def counting(model):
    """Stock loads an elastic checkpoint only if the groups have a step, as FusedAdam's do."""
    for group in (optimizer := grouped(model)).param_groups:
        group["step"] = 0
    return optimizer


def resumed(engine, make):
    """Return an engine that has loaded what this one saves."""
    with shared_folder() as folder:
        engine.save_checkpoint(folder)
        if engine.zero_gather_16bit_weights_on_model_save():
            assert engine.save_16bit_model(folder)
            expected = weights(engine)
            if dist.get_rank() == 0:
                assert_same(flat(torch.load(folder / "pytorch_model.bin").values()), expected)
        fresh = make()
        assert fresh.load_checkpoint(folder)[0]
    return fresh


def equals_stock(path, row, stage, ranks):
    """On 4 ranks there are two nodes, and there update methods run at every stage."""
    zero, node_size = section(path, row.value, row.beside), 2 if ranks.size == 4 else 1
    rounding = 5e-2 if row.config == WIDE else 1e-4
    steps = 2 if stage == 3 else STEPS  # Its gathers are slow on a busy machine.
    first, second = range(2), range(2, 2 * steps)  # Of micro-steps, two to a step.

    def run(entry, watched):
        make = partial(start, entry, stage, zero, row)
        train(engine := make(), first)
        fresh = resumed(engine, make) if row.saves and entry else None
        with dense_traffic(watched, node_size) as seen:
            train(engine, second)
        assert bool(seen) == (entry is None) or not watched, f"{entry}: {seen}"
        if entry:
            assert_counted(ds_plugins.stats(engine), steps)
            assert_replicas_identical(ranks, engine)
        if fresh:
            train(fresh, second)
            assert_same(weights(fresh), weights(engine))
        return weights(engine)

    watched = REDUCTIONS + GATHERS if node_size > 1 else REDUCTIONS
    if path == "use_all_reduce_for_fetch_params" and node_size == 1:
        watched = REDUCTIONS[1:]
    stock = run(None, REDUCTIONS)
    for spec in (GRADIENTS, UPDATES) if node_size > 1 or stage == 0 else (GRADIENTS,):
        assert_moved_alike(run(over(node_size, spec), watched), stock, spec, rounding)
    if row.weights and stage in (1, 2) and node_size == 1:
        found = run(f"{GRADIENTS},{WHOLE_WEIGHTS}", REDUCTIONS + GATHERS)
        assert_moved_alike(found, stock, WHOLE_WEIGHTS, max(rounding, 5e-3))
        found = run(f"{GRADIENTS},weights=sign", REDUCTIONS + GATHERS)
        assert_moved_alike(found, stock, "weights=sign", 0.7)
        assert found.count_nonzero() == stock.count_nonzero()


CASES = {
    f"{path}[{index}, stage {stage}]": partial(equals_stock, path, row, stage)
    for path, rows in TABLE.items()
    if isinstance(rows, list) and path in OPTIONS
    for index, row in enumerate(rows)
    if all(key in DeepSpeedZeroConfig.model_fields for key in row.beside)
    for stage in row.stages
}
_USUAL = r"^(parameter_alignment\[0|round_robin_gradients\[1|leaf_module.names)"
# Over nodes the backward pass is stock, so only what shapes the partitions and the step matters.
_OVER_NODES = (
    r"^(contiguous_gradients\[0|compute_grad_norm|retain_gpu|elastic_checkpoint\[1|sub_group_size"
    r"|param_persistence|gather_16bit|module_granularity|use_all_reduce|allgather_sequential"
    r"|round_robin_gradients\[1|parameter_alignment|pipeline_loading|enable_sanity|leaf_module.names"
    r"|offload_param.device\[1|cpu_offload\[)"
)
PLAN = plan(CASES, "deepspeed", {3: _USUAL}, _OVER_NODES)


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
