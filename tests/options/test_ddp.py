"""Each option of DistributedDataParallel equals stock under a lossless spec, or is refused."""

import copy
import inspect
import re
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import _ddp_optimization_mode
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _BufferCommHookLocation, _MixedPrecision

import slimgrad
from slimgrad import ConfigError
from tests import launch
from tests.models import assert_replicas_identical, assert_same, flat
from tests.options.sweep import (
    GRADIENTS,
    LOSSY,
    STEPS,
    UPDATES,
    Model,
    Untried,
    assert_all_compressed,
    assert_counted,
    assert_listed,
    assert_moved_alike,
    grouped,
    over,
    plan,
)


def nothing(_):
    pass


@dataclass(frozen=True)
class Row:
    options: object = field(default_factory=dict)  # The constructor's, or a function of the model.
    before: object = nothing  # It is given the model,
    then: object = nothing  # the wrapper,
    after: object = nothing  # and the wrapper with its hook.
    mode: object = True  # torch._dynamo.config.optimize_ddp
    compiled: bool = False
    sparse: bool = False
    unused: tuple = ()  # Modules.
    ignored: tuple = ()
    join: dict | None = None
    refusal: str = ""


class Buffered(Model):
    """Its buffer differs by rank, and reaches the loss."""

    def __init__(self, sparse=False, unused=()):
        super().__init__(sparse)
        self.register_buffer("seen", torch.tensor(float(dist.get_rank())))
        self.unused = unused

    def forward(self, rank, step):
        self.seen += rank
        weight = 1 + self.seen / 100
        if "head" in self.unused:
            tokens = torch.tensor([rank, step])
            return weight * self.block(self.embedding(tokens) + self.shift).square().mean()
        if "embedding" in self.unused:
            return weight * self.head(self.branch(torch.full((13,), rank + step / 9))).mean()
        return weight * super().forward(rank, step, "branch" not in self.unused)


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")[: len(shape)])


@cache
def another_group():
    return dist.new_group()


def delayed(model):
    named = [(name, p) for name, p in model.named_parameters() if name.startswith("head")]
    return {"delay_all_reduce_named_params": named, "param_to_hook_all_reduce": model.block[0].bias}


def all_delayed(model):
    named = [(".shift", model.shift)]  # As the reducer spells a top-level name.
    named += [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return {"delay_all_reduce_named_params": named, "param_to_hook_all_reduce": model.shift}


def ignoring(*names):
    return partial(
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model,
        params_and_buffers_to_ignore=names,
    )


def tied_and_ignored(model):
    model.twin = torch.nn.ParameterList([model.head.weight])
    ignoring("head.weight")(model)


def tensor_parallel(model):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model.block, mesh(dist.get_world_size(), 1)["tensor"], plan)


def buffer_hook(location, ddp):
    def hook(_, buffers):
        work = dist.all_reduce(buffers["seen"], dist.ReduceOp.MAX, async_op=True)
        work.wait()
        return [work.get_future()]

    ddp._register_buffer_comm_hook(None, hook, location)


FIND, VIEW = {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}
SKIP = {"skip_all_reduce_unused_params": True}
GPU = Untried("it needs a GPU. DDP only moves inputs and outputs by it")
TABLE = {
    "module": [Row(), Row(sparse=True)],
    "device_ids": GPU,
    "output_device": GPU,
    "dim": [Row({"dim": 1})],
    "broadcast_buffers": [Row({"broadcast_buffers": False})],
    "forward_sync_buffers": [Row({"forward_sync_buffers": False})],
    "init_sync": [Row({"init_sync": False})],
    "process_group": [Row(lambda _: {"process_group": another_group()})],
    "device_mesh": [
        Row(lambda _: {"device_mesh": mesh(dist.get_world_size())}),
        Row(lambda _: {"device_mesh": mesh(dist.get_world_size(), 1)["data"]}),
        Row(lambda _: {"device_mesh": mesh(dist.get_world_size(), 1)["data"]}, tensor_parallel),
    ],
    "bucket_cap_mb": [Row({"bucket_cap_mb": None}), Row({"bucket_cap_mb": 0})],
    "bucket_cap_mb_list": [Row({"bucket_cap_mb_list": [0.0001, 0.002, 0.0005]})],
    "find_unused_parameters": [Row(FIND, unused=("branch",))],
    "check_reduction": [Row({"check_reduction": True})],
    "gradient_as_bucket_view": [Row(VIEW)],
    "static_graph": [Row({"static_graph": True}, unused=("branch",))],
    "batched_grad_copy": [
        Row({"batched_grad_copy": True}),
        Row({"batched_grad_copy": True} | VIEW | FIND, unused=("branch",)),
    ],
    "skip_all_reduce_unused_params": [
        Row(SKIP),
        Row(SKIP | FIND, unused=("head", "branch")),  # DDP's first buckets.
        Row(SKIP | FIND | VIEW, unused=("embedding", "block")),  # Its last.
        Row(SKIP | {"static_graph": True}, unused=("head", "branch")),
    ],
    "delay_all_reduce_named_params": [
        Row(delayed),
        Row(lambda model: delayed(model) | VIEW),
        # Stock fails in its first forward pass.
        Row(all_delayed, refusal="delay_all_reduce_named_params.*Leave it out"),
    ],
    "param_to_hook_all_reduce": Untried("it comes only with delay_all_reduce_named_params"),
    "mixed_precision": [  # Stock fails on CPUs. It registers a hook in its constructor.
        Row(
            {"mixed_precision": _MixedPrecision(torch.bfloat16)},
            refusal="mixed_precision.*autocast",
        )
    ],
    "no_sync": Untried("every row accumulates under it"),
    "join": [Row(join={})],
    "join_hook": Untried("join() calls it"),
    "divide_by_initial_world_size": [
        Row(join={"divide_by_initial_world_size": False}),
        Row(VIEW | FIND, join={"divide_by_initial_world_size": False}, unused=("branch",)),
    ],
    "enable": [Row(join={"enable": False})],
    "throw_on_early_termination": [Row(join={"throw_on_early_termination": True})],
    "register_comm_hook": [
        Row(
            SKIP,  # A new reducer would drop the hook.
            then=lambda ddp: ddp.register_comm_hook(None, allreduce_hook),
            refusal="register_comm_hook has given it allreduce_hook. Leave",
        )
    ],
    "_register_builtin_comm_hook": [
        Row(
            then=lambda ddp: ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE),
            refusal="_register_builtin_comm_hook.*Leave",
        )
    ],
    "_register_fused_optim": [
        Row(
            then=lambda ddp: ddp._register_fused_optim(torch.optim.SGD, 0.1),
            refusal=r"_register_fused_optim.*optimizer\.step",
        )
    ],
    "_apply_optimizer_in_backward": [  # Stock fails on CPUs. Its first forward registers a hook.
        Row(
            before=lambda m: _apply_optimizer_in_backward(torch.optim.SGD, [m.head.bias], {}),
            refusal=r"_apply_optimizer_in_backward.*optimizer\.step",
        )
    ],
    "_register_buffer_comm_hook": [
        Row(then=partial(buffer_hook, location)) for location in _BufferCommHookLocation
    ],
    "_register_accum_grad_hook": Untried("the constructor calls it, for the Python reducer"),
    "_register_delay_all_reduce_hook": Untried("the constructor calls it"),
    "_set_params_and_buffers_to_ignore_for_model": [
        Row(before=ignoring("seen")),
        Row(before=ignoring("head.weight"), ignored=("head.weight",)),
        Row(before=ignoring("shift")),  # DDP reduces these two all the same.
        Row(before=tied_and_ignored),
    ],
    "_set_static_graph": [Row(after=lambda ddp: ddp._set_static_graph(), unused=("branch",))],
    "_set_ddp_sink_clone": [Row(FIND, then=lambda ddp: ddp._set_ddp_sink_clone(False))],
    "_set_ddp_runtime_logging_sample_rate": [
        Row(then=lambda ddp: ddp._set_ddp_runtime_logging_sample_rate(1))
    ],
    "_set_sparse_metadata": Untried(
        "stock fails without NCCL's sparse all-reduce. DDP keeps no trace of the call, and raises "
        "for a hook's sparse result"
    ),
    "_update_process_group": [
        Row(then=lambda ddp: ddp._update_process_group(another_group())),
        Row(after=lambda ddp: ddp._update_process_group(another_group())),
    ],
    "ddp_optimizer": [Row({"bucket_cap_mb": None}, mode="ddp_optimizer", compiled=True)],
    "no_optimization": [Row(mode="no_optimization", compiled=True)],
    "python_reducer_without_compiled_forward": [
        Row(mode="python_reducer_without_compiled_forward")
    ],
    "python_reducer": [Row(mode="python_reducer", refusal="optimize_ddp.*python_reducer.*default")],
}
OPTIONS = [
    *inspect.signature(DistributedDataParallel).parameters,
    *list(inspect.signature(DistributedDataParallel.join).parameters)[1:],
    *filter(
        re.compile(r"_?(set|register|update|enable)_|no_sync|join(_hook)?$").match,
        vars(DistributedDataParallel),
    ),
    *_ddp_optimization_mode,
    "_apply_optimizer_in_backward",
]


def test_every_option_is_listed():
    assert_listed(OPTIONS, TABLE)


def wrap(row):
    row.before(model := Buffered(row.sparse, row.unused))
    options = row.options(model) if callable(row.options) else row.options
    ddp = DistributedDataParallel(model, **{"bucket_cap_mb": 0.0005, **options})
    row.then(ddp)
    return ddp, grouped(model, 0 if row.sparse else 0.9)


@contextmanager
def waiting():
    """Stock never waits for its delayed all-reduce, which on CPUs races with the optimizer."""
    stock = dist.all_reduce

    def all_reduce(*args, **kwargs):
        if work := stock(*args, **kwargs):
            work.wait()
        return work

    with mock.patch.object(dist, "all_reduce", all_reduce):
        yield


def train(ddp, optimizer, steps, clip=None):
    for step in steps:
        optimizer.zero_grad()
        for last in (False, True) if step else (True,):  # A static graph must start in sync.
            with nullcontext() if last else ddp.no_sync():
                ddp(dist.get_rank(), 2 * step + last).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(ddp.parameters(), clip)
        optimizer.step()


def run(row, spec, steps=STEPS):
    ddp, optimizer = wrap(row)
    named = dict(ddp.module.named_parameters())  # Tensor parallelism hides some later.
    hook = spec and slimgrad.register_ddp_hook(ddp, optimizer, spec)
    row.after(ddp)
    front = torch.compile(ddp, backend="aot_eager") if row.compiled else ddp
    uneven = row.join is not None and set(row.join) <= {"divide_by_initial_world_size"}
    joining = nullcontext() if row.join is None else ddp.join(**row.join)
    with joining, nullcontext() if hook else waiting():
        train(front, optimizer, range(steps + uneven * dist.get_rank()))
    if hook:
        assert_counted(hook.stats(), steps + uneven * (dist.get_world_size() - 1))
        hook.remove()
    return {name: named[name] for name, _ in Model().named_parameters()}


def equals_stock(row, engine):
    node_size = 2 if engine.size == 4 else 1
    stock = flat(run(row, None).values())
    joins = row.join is not None and row.join.get("enable", True)
    for spec in (GRADIENTS, "none:warmup_steps=0") if joins else (GRADIENTS, UPDATES):
        found = flat(run(row, over(node_size, spec)).values())
        assert_moved_alike(found, stock, spec)
    lossy, stock = (run(row, spec, steps=1) for spec in (over(node_size, LOSSY), None))
    assert_all_compressed(lossy, stock, but=row.unused + row.ignored)


def is_refused(row, engine):
    ddp, optimizer = wrap(row)

    def state():
        return {
            "reducer": vars(ddp).get("reducer"),
            "hooks": list(vars(ddp).get("_comm_hooks", ())),
            "ignored": set(ddp.parameters_to_ignore),
            "attributes": (set(vars(ddp)), set(vars(optimizer))),
            "weights": flat(ddp.parameters()),
        }

    before = state()
    with pytest.raises(ConfigError, match=row.refusal):
        slimgrad.register_ddp_hook(ddp, optimizer, GRADIENTS)
    assert_same(state(), before)


def try_out(row, engine):
    with torch._dynamo.config.patch(optimize_ddp=row.mode):
        (is_refused if row.refusal else equals_stock)(row, engine)


CASES = {
    f"{name}[{index}]": partial(try_out, row)
    for name, rows in TABLE.items()
    if isinstance(rows, list) and name in OPTIONS
    for index, row in enumerate(rows)
}
cases = partial(launch.register, CASES)


@cases()
def an_option_of_one_rank_is_refused_on_all(engine):
    ddp, optimizer = wrap(Row())
    if engine.rank == 1:
        ddp.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ConfigError, match="register_comm_hook"):
        slimgrad.register_ddp_hook(ddp, optimizer, GRADIENTS)


@cases()
def where_the_engine_stays_stock_nothing_is_refused(engine):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        ddp, optimizer = wrap(Row())
    slimgrad.register_ddp_hook(ddp, optimizer, over(engine.size, GRADIENTS))


@cases()
def other_ranks_are_refused_until_the_hook_is_removed(engine):
    ddp, optimizer = wrap(Row())
    hook, first = slimgrad.register_ddp_hook(ddp, optimizer, GRADIENTS), dist.new_group([0])
    with pytest.raises(ConfigError, match=r"_update_process_group.*remove\(\)"):
        ddp._update_process_group(first)
    train(ddp, optimizer, range(2))
    assert_replicas_identical(engine, ddp)
    hook.remove()
    ddp._update_process_group(first)


@cases()
def delayed_parameters_stay_in_step_when_local_gradients_are_clipped(engine):
    ddp, optimizer = wrap(Row(delayed))
    slimgrad.register_ddp_hook(ddp, optimizer, UPDATES)
    train(ddp, optimizer, range(STEPS), clip=0.1)
    assert_replicas_identical(engine, ddp)


@cases()
def hidden_parameters_are_refused(engine):
    row = replace(TABLE["device_mesh"][2], then=lambda ddp: ddp(0, 0), refusal="device_mesh.*Regis")
    is_refused(row, engine)


_REBUILT = {
    "delay_all_reduce_named_params": 0,
    "skip_all_reduce_unused_params": 1,
    "device_mesh": 2,
}


@cases(*(pair for pair in _REBUILT.items() if pair[0] in OPTIONS))
def removal_brings_an_option_back(name, index, engine):
    row = TABLE[name][index]
    ddp, optimizer = wrap(row)
    named = dict(ddp.module.named_parameters())
    settings = ("parameters_to_ignore", "skip_all_reduce_unused_params")
    before = copy.deepcopy([getattr(ddp, setting, None) for setting in settings])
    hook = slimgrad.register_ddp_hook(ddp, optimizer, GRADIENTS)
    train(ddp, optimizer, range(2))
    hook.remove()
    assert [getattr(ddp, setting, None) for setting in settings] == before
    with waiting(), mock.patch.object(optimizer, "zero_grad", partial(optimizer.zero_grad, False)):
        train(ddp, optimizer, range(2, STEPS))
    stock = run(row, None)
    assert_moved_alike(flat(named[key] for key in stock), flat(stock.values()), name)


_COMPILED = "ddp_optimizer|no_optimization"
_RARELY = (  # Other tests have them, or they leave the gradients' path alone.
    r"module|dim|\w+_buffers\[|init_sync|process_group|device_mesh.[01]|bucket_cap_mb\[|find_unused"
    r"|check_red|gradient_as|static_graph|join|enable|throw_on|_set_ddp|_register_buffer|\w+_without"
)
PLAN = plan(CASES, "ddp", {3: f"^(?!{_COMPILED}|{_RARELY})"}, over_nodes=f"^(?!{_COMPILED})")


@pytest.mark.quick(r"ddp-3")
@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
