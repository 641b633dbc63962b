"""The script owns its model and its process: under `auto`, and again after `remove()`.

Cases here compare the whole process, so none leaves a patch behind for the next.
"""

import copy
import gc
import logging
import re
import signal
import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from itertools import product
from logging.handlers import BufferingHandler
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from slimgrad import parse_spec
from slimgrad.comm import nodes
from slimgrad.runners import command
from slimgrad.runners.command import Flags
from slimgrad.synchronizer import Synchronizer
from tests import launch
from tests.models import (
    FRONTS,
    Network,
    Stream,
    adam,
    assert_replicas_identical,
    assert_same,
    flat,
    seeded,
    sgd,
    train,
)

CASES = {}
cases = partial(launch.register, CASES)
OPTIMIZERS = {"adam": adam, "sgd": sgd}


def start(engine, spec="auto", model=None, optimizer=adam):
    model = model or Network()
    return model, engine.wrap(spec, model, optimizer(model))


def patches():
    """Name the functions of ours that stand in a class or a module of torch or of an engine."""
    theirs, ours = ("torch", "horovod", "deepspeed"), ("slimgrad", "hvd_compress", "ds_plugins")
    modules = [m for name, m in sys.modules.copy().items() if name.split(".")[0] in theirs]
    classes = {c for m in modules for c in vars(m).values() if issubclass(type(c), type)}
    return {
        f"{owner.__name__}.{name}"
        for owner in (*modules, *classes)
        for name, value in vars(owner).items()
        if type(value) is type(patches) and value.__globals__.get("__name__", "").startswith(ours)
    }


@cases(("adam",), ("sgd",))
def auto_patches_only_the_scaler_and_the_engines_shutdown(optimizer, engine):
    model, wrapped = start(engine, optimizer=OPTIMIZERS[optimizer])
    train(wrapped, model, engine.rank, range(3))
    seams = r"GradScaler\.|\.destroy_process_group$|\.shutdown$"
    assert [name for name in patches() if not re.search(seams, name)] == []


@cases()
def a_runners_patches_can_be_undone(engine):
    name = {"DDP": "slimgrad.runners.torchrun", "Horovod": "hvd_compress.runner"}
    runner = import_module(name.get(type(engine).__name__, "ds_plugins.__main__")).RUNNER
    FRONTS.clear()
    gc.collect()
    before, flags = patches(), Flags(parse_spec("auto"), None, engine.folder / "state", 3)
    followers = Synchronizer.on_attach.copy()
    with mock.patch.object(command.logs, "show"):
        undo = command.start(runner, flags)
    assert "torch.save" in patches()
    undo()
    assert patches() == before
    assert Synchronizer.on_attach == followers


@cases(("float32",), ("bfloat16",), ("float64",))
def outside_the_step_all_ranks_hold_the_same_weights(dtype, engine):
    strided = {"memory_format": torch.channels_last} if dtype == "float32" else {}
    model = Network().to(getattr(torch, dtype), **strided)
    _, wrapped = start(engine, "auto:bucket_size=300,exclude=norm", model)
    for step in range(12):
        before = flat(model.parameters())
        wrapped.optimizer.zero_grad()
        model.loss(engine.rank, step).backward()
        wrapped.synchronize()
        assert_same(flat(model.parameters()), before)
        with getattr(wrapped.optimizer, "skip_synchronize", nullcontext)():
            wrapped.step()
        assert_replicas_identical(engine, model)
        assert not torch.equal(flat(model.parameters()), before)


@cases()
def masks_running_averages_and_rollbacks_hold(engine):
    model, wrapped = start(engine, model=Stream())
    keep, average = torch.rand(19, 23, generator=seeded(1)) < 0.5, flat(model.parameters())
    for step in range(20):
        train(wrapped, model, engine.rank, [step])
        model.p0.data.mul_(keep)
        average.lerp_(flat(model.parameters()), 0.1)
        if step == 5:
            kept = [p.detach().clone() for p in model.parameters()]
    assert not model.eval().state_dict()["p0"][~keep].any()
    assert_same(*engine.gather(average)[:2])
    for p, old in zip(model.parameters(), kept, strict=True):
        p.data.copy_(old)
    assert_same(flat(model.state_dict().values()), flat(kept))
    train(wrapped, model, engine.rank, [20])
    assert_replicas_identical(engine, model)


@cases()
def saving_from_a_signal_handler_changes_nothing(engine):
    results, saves = [], []
    for interval in (0, 0.002 * (engine.rank == 0)):
        model, wrapped = start(engine)
        signal.signal(signal.SIGALRM, lambda *_, own=model: saves.append(len(own.state_dict())))
        signal.setitimer(signal.ITIMER_REAL, interval, interval)
        train(wrapped, model, engine.rank, range(30))
        signal.setitimer(signal.ITIMER_REAL, 0)
        results.append(flat(model.parameters()))
    assert_same(*results)
    assert saves or engine.rank


@cases()
def ranks_with_unlike_data_find_the_optimum_of_their_mean(engine):
    """Rank 0 pulls nine times as hard. Without the gain, Adam's ranks would have a vote each."""
    model, wrapped = start(engine, model=Stream([(200,)]), optimizer=partial(adam, weight_decay=0))
    model.p0.data.zero_()
    pull, target = (1, 0) if engine.rank else (9, 1)
    for step in range(300):
        wrapped.optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / 300)
        wrapped.optimizer.zero_grad()
        noise = torch.randn(200, generator=seeded(engine.rank, step))
        model.backward([pull * (model.p0.detach() - target + noise)])
        wrapped.step()
    assert model.p0.mean().item() == pytest.approx(9 / (8 + engine.size), abs=0.02)


@cases(("auto",), ("drift",), ("topk:momentum=0.5",))
def a_closure_gives_the_same_steps_and_one_warning(spec, engine):
    logging.getLogger("slimgrad").addHandler(handler := BufferingHandler(100))
    model, wrapped = start(engine, spec)
    for step in range(5):

        def closure(step=step):
            assert wrapped.optimizer.param_groups[0]["betas"] == (0.9, 0.999)
            wrapped.optimizer.zero_grad()
            model.loss(engine.rank, step).backward()
            wrapped.synchronize()

        with getattr(wrapped.optimizer, "skip_synchronize", nullcontext)():
            wrapped.step(closure) if step % 2 else wrapped.step(closure=closure)
    logging.getLogger("slimgrad").removeHandler(handler)
    told = [r.levelno for r in handler.buffer if "in place of (0.9, 0.999)" in r.getMessage()]
    assert told == [logging.WARNING] * (engine.rank == 0 and spec != "auto")  # That has no cap.
    other, plain = start(engine, spec)
    train(plain, other, engine.rank, range(5))
    wrapped.remove()
    plain.remove()
    assert_same(flat(model.parameters()), flat(other.parameters()))


def process():
    gc.collect()
    own = psutil.Process()
    return patches(), own.num_threads(), own.num_fds()


@cases(
    *product(["auto", "drift", "local_steps", "cser", "liec", "topk:momentum=0.5"], ["adam"]),
    ("auto", "sgd"),
)
def after_remove_training_is_stock_and_nothing_is_left(spec, optimizer, engine):
    FRONTS.clear()  # Earlier cases' hooks follow every scaler for as long as they live.
    for _ in range(nodes._MOST_COPIES * dist.is_initialized()):  # So many stay, for all models.
        nodes.apart(dist.group.WORLD)
    gc.collect()
    make, scaler = OPTIMIZERS[optimizer], torch.amp.GradScaler("cpu")
    other, stock = start(engine, None, optimizer=make)
    train(stock, other, engine.rank, [0])
    before, attributes = process(), set(vars(scaler))
    model, wrapped = start(engine, spec, optimizer=make)
    train(wrapped, model, engine.rank, range(4))
    if spec == "auto" and optimizer == "adam":
        wrapped.optimizer.param_groups[0]["estimate"] = 0.5 + engine.rank  # As Prodigy keeps.
    assert ("Module.state_dict" in patches()) == (spec in ("drift", "local_steps", "cser", "liec"))
    wrapped.remove()
    wrapped.remove()
    assert process() == before, (process(), before)
    assert set(vars(scaler)) == attributes
    assert vars(wrapped.optimizer).keys() == vars(stock.optimizer).keys()
    assert wrapped.optimizer.param_groups[0].get("estimate", 0.5) == 0.5
    assert not wrapped.optimizer._optimizer_step_pre_hooks
    assert not wrapped.optimizer._optimizer_step_post_hooks
    with pytest.raises(RuntimeError, match=r"remove\(\) has dropped the state"):
        wrapped.state_dict()

    other.load_state_dict(model.state_dict())
    stock.optimizer.load_state_dict(copy.deepcopy(wrapped.optimizer.state_dict()))
    for pair in (wrapped, model), (stock, other):
        train(*pair, engine.rank, range(4, 8))
    assert_replicas_identical(engine, model)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=1e-6)
    assert wrapped.stats()["steps"] == 4


@cases()
def remove_between_backward_and_step_keeps_ranks_together(engine):
    model, wrapped = start(engine)
    train(wrapped, model, engine.rank, range(2))
    wrapped.optimizer.zero_grad()
    model.loss(engine.rank, 2).backward()
    if hasattr(wrapped.optimizer, "synchronize"):
        with pytest.raises(RuntimeError, match="gradients are in flight"):
            wrapped.remove()
    wrapped.synchronize()
    wrapped.remove()
    with getattr(wrapped.optimizer, "skip_synchronize", nullcontext)():
        wrapped.step()
    assert_replicas_identical(engine, model)


PLAN = launch.plan(
    CASES,
    {("ddp", 2): None, ("ddp", 3): launch.ALL, ("horovod", 2): launch.ALL, ("horovod", 3): None},
)
# DeepSpeed's step takes no closure, and its plug-in stays for as long as its engine.
PLAN += launch.plan(
    [case for case in CASES if "closure" not in case and "remove" not in case],
    {("deepspeed", 2): launch.ALL, ("deepspeed", 3): None},
)


@pytest.mark.first  # Engines keep the hooks of earlier cases alive.
@pytest.mark.quick(r"ddp-3")
@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
