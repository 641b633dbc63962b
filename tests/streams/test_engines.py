"""No engine has a race between streams under slimgrad, and each wait is needed for that."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from benchmarks.records import DRIFT
from slimgrad.comm.streams import HomeStreams
from slimgrad.integrations import fsdp_seam
from tests.launch import check, plan, register
from tests.models import adam, assert_same
from tests.streams.runs import Narrow, Spare, Sparse, run

pytestmark = pytest.mark.slow

CASES = {}
KEYS = "warmup_steps=1,bucket_size=256"
TOPK, AUTO = f"topk:density=0.1,{KEYS}", f"auto:{KEYS}"
BATCHES = "auto:density=0.1,warmup_steps=1,bucket_size=4"  # Several are under way at once.
OVERLAP, OFFLOAD = {"overlap_comm": True}, {"offload_optimizer": {"device": "cpu"}}
FP16 = {"dtype": "fp16", "fp16": {"enabled": True, "initial_scale_power": 4}}
WIDE = {"dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}}
NARROW = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)}
ADAM, NODES = {"optimizer": adam}, {"node_size": 2}
# With none that persists, ZeRO's step does not end by waiting for the device.
FLEETING = {"stage3_param_persistence_threshold": 0}

# A name starts with the engine. Those that end in "!" run by default.
RUNS = {
    "zero0 fp16 !": (AUTO, FP16 | ADAM | {"overflow": True}),
    "zero0 nodes": (TOPK, NODES | {"dtype": "bf16"}),
    "zero1 overlap !": (AUTO, ADAM | {"zero": OVERLAP, "dtype": "bf16"}),
    "zero1 offload": (TOPK, FP16 | {"zero": OVERLAP | OFFLOAD, "accumulate": 2, "hooks": 2}),
    "zero1 wide": (f"{TOPK},weights=sign", WIDE | {"accumulate": 2}),
    "zero1 wide nodes": (TOPK, WIDE | NODES),
    "zero1 nodes": (AUTO, FP16 | ADAM | NODES | {"zero": OVERLAP}),
    "zero2 hooks !": (TOPK, {"zero": OVERLAP, "accumulate": 2, "hooks": 2}),
    "zero2 offload !": (
        f"{TOPK},weights=topk",
        FP16 | {"zero": OVERLAP | OFFLOAD, "accumulate": 2, "overflow": True},
    ),
    "zero2 aside": (AUTO, ADAM | {"aside": "steps"}),
    "zero2 wide": (TOPK, WIDE | {"zero": OVERLAP, "accumulate": 2}),
    "zero2 scattered": (TOPK, WIDE | {"zero": OVERLAP | {"contiguous_gradients": False}}),
    "zero2 not held": (
        f"{TOPK},hold_gradients=false,residual=bf16",
        FP16 | {"zero": OVERLAP, "hooks": 2, "overflow": True},
    ),
    "zero2 nodes": (AUTO, ADAM | NODES | {"zero": OVERLAP, "dtype": "bf16", "accumulate": 2}),
    "zero2 nodes offload": (TOPK, NODES | {"zero": OFFLOAD}),
    "zero2 nodes overlap offload": (AUTO, FP16 | ADAM | NODES | {"zero": OVERLAP | OFFLOAD}),
    "zero3 fp16 !": (AUTO, FP16 | ADAM | {"zero": OVERLAP, "overflow": True}),
    "zero3 bf16": (TOPK, {"zero": OVERLAP, "dtype": "bf16", "accumulate": 2, "hooks": 2}),
    "zero3 offload": (TOPK, {"zero": OVERLAP | OFFLOAD}),
    "zero3 not held": (f"{TOPK},hold_gradients=false", {"zero": OVERLAP, "accumulate": 2}),
    "zero3 nodes fp16 !": (TOPK, FP16 | NODES | {"zero": OVERLAP}),
    "zero3 nodes fleeting": (
        "drift:density=0.1,lead=0,warmup_steps=0",
        NODES | {"zero": OVERLAP | FLEETING},
    ),
    "zero3 nodes offload": (AUTO, FP16 | ADAM | NODES | {"zero": OVERLAP | OFFLOAD}),
    "ddp hooks !": (TOPK, {"hooks": 1, "accumulate": 2, "overflow": True}),
    "ddp aside": (AUTO, ADAM | {"aside": "steps", "gradient_as_bucket_view": True}),
    "ddp made aside": (AUTO, ADAM | {"aside": "start", "hooks": 1}),
    "ddp bf16 !": (AUTO, ADAM | {"hooks": 1, "model": Narrow, "overflow": True}),
    "ddp unused": (TOPK, {"hooks": 1, "model": Spare, "find_unused_parameters": True}),
    "ddp nodes !": (AUTO, ADAM | NODES | {"hooks": 1}),
    "ddp nodes batches !": (BATCHES.replace("=4", "=2"), ADAM | NODES),
    "ddp nodes drift !": (f"{DRIFT},{KEYS}", ADAM | NODES | {"hooks": 1}),
    "fsdp narrow !": (TOPK, NODES | NARROW),
    "fsdp accumulating": (AUTO, ADAM | NODES | {"accumulate": 2}),
    "fsdp overflow": (TOPK, NODES | {"overflow": True}),
    "horovod hooks !": (TOPK, {"hooks": 2, "accumulate": 2, "overflow": True}),
    "horovod made aside": (TOPK, {"aside": "start"}),
    "horovod aside !": (BATCHES, ADAM | {"aside": "steps", "overflow": True}),
    "horovod auto": (AUTO, ADAM | {"hooks": 2, "accumulate": 2}),
    "horovod sparse": (
        TOPK,
        {"hooks": 2, "model": Sparse, "sparse_as_dense": True, "aside": "steps"},
    ),
}
RUNS |= {
    f"{kind} {method}": (f"{method}{',' if ':' in method else ':'}{KEYS}", {"hooks": 1})
    for kind in ("ddp", "horovod")
    for method in (
        "topk:density=0.1,two_way=true",
        "threshold:density=0.1",
        "liec",
        "momentum_delta",
        "signsgd",
        "co3",
        "cser",
        "local_steps:period=3",
        "drift:density=0.1",
    )
}


def on(name, ranks, **changes):
    spec, options = RUNS[name]
    return run(name.split()[0], ranks, **{"spec": spec} | options | changes)


def assert_found(ranks, device):
    assert any(ranks.gather(torch.tensor([len(device.races)])))


@register(CASES, *((name,) for name in RUNS))
def has_no_race(name, ranks):
    device = on(name, ranks)
    assert not device.races, device.report()


# Stock Horovod's results are ready on the default stream alone. For "fleeting", see below.
_STOCK_RACES = "horovod aside", "horovod sparse", "zero3 nodes fleeting"


@register(CASES, *((name,) for name in RUNS if not name.startswith(_STOCK_RACES)))
def stock_has_none(name, ranks):
    # On two, ZeRO fills a bucket from one stream that it has allocated on the other.
    device = on(name, ranks, spec=None, hooks=min(RUNS[name][1].get("hooks", 0), 1))
    assert not device.races, device.report()


@register(CASES, ("zero3 nodes fleeting",))
def stock_gathers_weights_without_waiting_for_its_step(name, ranks):
    races = on(name, ranks, spec=None).races
    assert races
    assert all("_reassign_or_swap_out" in race.earlier for race in races)


@register(
    CASES,
    ("zero2 hooks !", "home.wait_stream(caller)"),
    ("zero2 aside", "caller.wait_stream(home)"),
    ("zero1 overlap !", "self.average_tensor("),
    ("zero2 nodes offload", "get_accelerator().synchronize()", "seams/nodes.py"),
    ("zero3 bf16", "param.grad.record_stream("),
    ("zero3 offload", "caller.wait_stream(home)"),
    ("zero3 nodes fp16 !", "_hold_up(self.optimizer.reduce_and_partition_stream)"),
    ("zero3 nodes fleeting", "self._GATHER_STREAM"),
    ("ddp hooks !", "home.wait_stream(caller)"),
    ("ddp aside", "caller.wait_stream(home)"),
    ("ddp made aside", "comm/transport.py"),
    ("horovod hooks !", "home.wait_stream(caller)"),
    ("horovod auto", "hvd_compress/transport.py", "wait_event(done)"),
    ("horovod aside !", "stream.wait_stream(default)"),
    ("horovod aside !", "tensor.record_stream(stream)"),
)
def races_without(name, *rest):
    *without, ranks = rest
    device = on(name, ranks, without=without)
    assert device.left_out
    assert_found(ranks, device)


@register(CASES, ("zero3 fp16 !",))
def races_away_from_the_stream_that_zero_reduces_on(name, ranks):
    def on_the_default(devices):
        with torch.cpu.stream(torch.cpu.default_stream()):
            return HomeStreams(devices)

    with mock.patch("ds_plugins.seams.flat.HomeStreams", on_the_default):
        assert_found(ranks, on(name, ranks))


@register(CASES, ("horovod sparse",))
def races_if_a_replaced_gradient_is_freed(name, ranks):
    forgetful = property(lambda _: [], lambda *_: None)
    with mock.patch("hvd_compress.adapter.Adapter._replaced", forgetful, create=True):
        assert_found(ranks, on(name, ranks))


@register(CASES, ("fsdp narrow !",))
def races_if_the_hook_has_a_stream_of_its_own(name, ranks):
    stock = fsdp_seam.replace

    def replace(owner, name, value):
        return nullcontext if name == "_all_reduce_hook_stream" else stock(owner, name, value)

    with mock.patch.object(fsdp_seam, "replace", replace):
        assert_found(ranks, on(name, ranks))


@register(CASES, ("zero2",))
def the_host_does_not_wait_for_each_gradient_that_is_absorbed(kind, ranks):
    once, thrice = (
        run(kind, ranks, f"{TOPK},hold_gradients=false", accumulate=n).host_reads for n in (1, 3)
    )
    assert len(once) == len(thrice) > 0, (once, thrice)


@register(CASES, ("zero2 not held",))
def an_overflow_is_left_out_alike_when_the_host_runs_ahead(name, ranks):
    assert_same(on(name, ranks).weights, on(name, ranks, runs_ahead=False).weights)


_USUAL = r"^(has_no|races).* !'|^stock_has.*(zero2 offload|zero3 fp16|horovod hooks|narrow) !"
_HOROVOD = {name: case for name, case in CASES.items() if "['horovod" in name}
PLAN = plan(_HOROVOD, {("horovod", 2): _USUAL}) + plan(
    [name for name in CASES if name not in _HOROVOD], {("deepspeed", 4): _USUAL}
)


@pytest.mark.parametrize(("engine", "ranks", "name"), PLAN)
def test_case(engine, ranks, name):
    check(__name__, name, engine, ranks, timeout=900)
