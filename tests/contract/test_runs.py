"""What real runs meet, for every method: loss scaling, one checkpoint file, other sets of ranks."""

import copy
import gc
import pickle
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad import ConfigError, parse_spec
from slimgrad.comm import objects
from slimgrad.methods.registry import method_type
from tests import launch
from tests.contract.test_contract import GUARDED, STATEFUL, held_back, without_bytes
from tests.engines import OverTransport
from tests.models import Stream, assert_replicas_identical, assert_same, flat, optimizer_for, train

CASES = {}
cases = partial(launch.register, CASES)
EACH = [(spec,) for spec in STATEFUL]


def start(engine, spec, shapes=Stream.SHAPES, **options):
    model = Stream(shapes)
    return model, engine.wrap(spec, model, optimizer_for(spec, model, **options))


def outcome(model, wrapped):
    wrapped.average_parameters()
    return {"weights": flat(model.parameters()), **without_bytes(wrapped.state_dict())}


@cases(*((spec,) for spec in GUARDED if "fp16" not in spec), ("threshold:threshold=3",))
def a_loss_scale_that_grows_and_backs_off_leaves_no_trace(spec, engine):
    model, wrapped = start(engine, spec)
    scaler, scales = torch.amp.GradScaler("cpu", 1024.0, growth_interval=2), set()
    for step in (0, 1, 2, "overflow", 3, "overflow", 4, 5, 6):
        gradients = model.gradients(engine.rank, 99 if step == "overflow" else step)
        if step == "overflow" and engine.rank == 1:
            gradients[4][7] = 1e36  # Finite until it is scaled.
        model.zero_grad()
        scaler.scale(model.loss(gradients)).backward()
        if step not in (1, 5):  # Horovod documents this call, and some scripts forget it.
            wrapped.synchronize()
        scaler.unscale_(wrapped.optimizer)
        with getattr(wrapped.optimizer, "skip_synchronize", nullcontext)():
            scaler.step(wrapped.optimizer)
        scaler.update()
        scales.add(scaler.get_scale())
    assert (len(scales), wrapped.stats()["skipped_steps"]) == (3, 2)
    scaled = outcome(model, wrapped)
    model, wrapped = start(engine, spec)
    train(wrapped, model, engine.rank, range(7))
    assert_same(scaled, outcome(model, wrapped))


@cases()
def under_local_steps_one_rank_skips_its_overflow_alone(engine):
    def run(scaled):
        model, wrapped = start(engine, "local_steps:period=3,bucket_size=218")
        scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=scaled)
        for step in range(12):
            gradients, bad = model.gradients(engine.rank, step), step in (2, 3, 4, 8)
            if bad := bad and engine.rank == 1:
                gradients[4][7] = 1e38
            model.zero_grad()
            scaler.scale(model.loss(gradients)).backward()
            wrapped.synchronize()
            with getattr(wrapped.optimizer, "skip_synchronize", nullcontext)():
                if scaled or not bad:
                    scaler.step(wrapped.optimizer)
            scaler.update()
            engine.gather(torch.ones(1))  # The script's own collective, as for its loss.
        assert scaler.get_scale() == (1 if not scaled else 64 if engine.rank == 1 else 1024)
        found = outcome(model, wrapped)
        assert_replicas_identical(engine, model)
        assert found["weights"].isfinite().all()
        return found

    assert_same(run(scaled=True), run(scaled=False))


@cases((False,), (True,))
def a_scaler_made_for_each_epoch_is_followed_and_can_be_pickled(frozen, engine):
    model, wrapped = start(engine, "topk")
    for step in range(6):
        if step % 2 == 0:
            scaler = torch.amp.GradScaler("cpu", 4.0**step)
            if frozen:
                gc.freeze()
        model.zero_grad()
        scaler.scale(model.loss(model.gradients(engine.rank, step))).backward()
        scaler.unscale_(wrapped.optimizer)
        with getattr(wrapped.optimizer, "skip_synchronize", nullcontext)():
            scaler.step(wrapped.optimizer)
        scaler.update()
    gc.unfreeze()
    pickled = pickle.dumps(scaler)
    assert b"slimgrad" not in pickled
    assert pickle.loads(pickled).scale(torch.ones(())) == 4.0**4
    scaled = outcome(model, wrapped)
    model, wrapped = start(engine, "topk")
    train(wrapped, model, engine.rank, range(6))
    assert_same(scaled, outcome(model, wrapped))


@cases()
def fp16_keeps_the_loss_scale_that_saves_small_gradients(engine):
    model, wrapped = start(engine, "fp16", [(5,)])
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model.loss([torch.full((5,), 2.0**-30)])).backward()
    scaler.unscale_(wrapped.optimizer)
    assert model.p0.grad.tolist() == [2.0**-30] * 5


@cases(*EACH)
def one_file_resumes_every_rank_exactly(spec, engine):
    path = engine.folder / "state.pt" if engine.rank == 0 else Path("/no/such/disk")
    model, wrapped = start(engine, spec)
    train(wrapped, model, engine.rank, range(5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "_PIECE", 5000)
        wrapped.save(path)
    other, resumed = start(engine, spec)
    other.load_state_dict(model.state_dict())
    if not method_type(parse_spec(spec)).traits.local:  # Otherwise the file has each rank's.
        resumed.optimizer.load_state_dict(copy.deepcopy(wrapped.optimizer.state_dict()))
    resumed.load(path)
    results = []
    for pair in (model, wrapped), (other, resumed):
        train(*pair[::-1], engine.rank, range(5, 9))
        results.append(outcome(*pair))
    assert_same(*results)


@cases()
def a_schedule_may_leave_numpy_numbers_in_the_optimizer(engine):
    model, wrapped = start(engine, "drift")
    group = wrapped.optimizer.param_groups[0]
    group["lr"] = np.cos(1.5)
    train(wrapped, model, engine.rank, [0])
    wrapped.save(engine.folder / "numpy.pt")
    wrapped.load(engine.folder / "numpy.pt")
    assert wrapped.optimizer.param_groups[0]["lr"] == np.cos(1.5)
    wrapped.optimizer.param_groups[0]["odd"] = object() if engine.rank else 0
    with pytest.raises(ConfigError, match="holds a value of type object"):
        wrapped.save(engine.folder / "numpy.pt")


@cases()
def under_drift_a_script_may_clamp_its_weights(engine):
    model, wrapped = start(engine, "drift:density=0.1", lr=0.001)
    for step in range(60):
        train(wrapped, model, engine.rank, [step])
        model.p0.data.clamp_(-0.05, 0.05)
    assert model.eval().p0.abs().max() < 0.3
    assert_replicas_identical(engine, model)


@cases((False,), (True,))
def under_drift_a_script_may_swap_other_weights_in_and_out(early, engine):
    """As for evaluating an average of the weights. `early` calls eval() in between."""
    model, wrapped = start(engine, "drift")
    train(wrapped, model, engine.rank, range(5))
    kept = [p.detach().clone() for p in model.parameters()]
    model.train(not early)
    for p in model.parameters():
        p.data.fill_(3)
    assert (flat(model.eval().parameters()) == 3).all()
    for p, old in zip(model.train().parameters(), kept, strict=True):
        p.data.copy_(old)
    train(wrapped, model, engine.rank, range(5, 21 if early else 6))
    assert_replicas_identical(engine, model.eval())


@cases()
def under_drift_the_shared_weights_can_be_seen_between_backward_and_step(engine):
    results = []
    for look in (False, True):
        model, wrapped = start(engine, "drift:values=fp32")
        train(wrapped, model, engine.rank, range(3))
        wrapped.optimizer.zero_grad()
        model.backward(model.gradients(engine.rank, 3))
        wrapped.synchronize()
        if look:
            assert_replicas_identical(engine, model.eval())
        with getattr(wrapped.optimizer, "skip_synchronize", nullcontext)():
            wrapped.step()
        results.append(flat(model.eval().parameters()))
    torch.testing.assert_close(*results)


def save_elsewhere(engine, spec, ranks, **options):
    """Have rank 0 write the file of a run on another number of ranks. Return its final model."""

    def rank(transport):
        model, wrapped = start(OverTransport(transport), spec, **options)
        train(wrapped, model, transport.rank, range(3))
        wrapped.save(engine.folder / f"{engine.rank}.pt")
        return model, wrapped.optimizer.state_dict()

    return run_ranks(ranks, rank)[0]


@cases(
    *(
        (spec, ranks)
        for spec in (
            "topk:two_way=true,",
            "threshold:",
            "liec:period=50,",
            "drift:lead=1,",
            "drift:lead=0,decay=1,",
            "local_steps:period=3,decay=1,outer_rate=1,",
        )
        for ranks in (1, 5)
    )
)
def no_gradient_is_lost_with_other_ranks_buckets_and_density(spec, before, engine):
    plain = {"lr": 1, "momentum": 0}
    trained, _ = save_elsewhere(engine, f"{spec}density=0.02,bucket_size=300", before, **plain)
    model, wrapped = start(engine, f"{spec}density=0.1", **plain)
    initial = flat(model.parameters())
    model.load_state_dict(trained.state_dict())
    wrapped.load(engine.folder / "0.pt")
    train(wrapped, model, engine.rank, range(3, 6))
    wrapped.average_parameters()
    assert wrapped.stats()["steps"] == 6
    assert wrapped.stats()["density"] > 0.07
    owed = sum(
        flat(model.gradients(rank, step)) / ranks
        for step, ranks in enumerate([before] * 3 + [engine.size] * 3)
        for rank in range(ranks)
    )
    held = sum(engine.gather(held_back(model, wrapped.state_dict())))
    torch.testing.assert_close(initial - flat(model.parameters()) + held, owed, rtol=0, atol=3e-5)


@cases(("none",), ("linear",), ("estk",))
def momentum_survives_another_number_of_ranks(predictor, engine):
    """Once everything is sent again, the optimizer must hold the true mean momentum."""
    spec = f"momentum_delta:predictor={predictor},values=fp32,density="
    _, optimizer = save_elsewhere(engine, spec + "0.1", 4)
    model, wrapped = start(engine, spec + "1")
    wrapped.optimizer.load_state_dict(optimizer)
    wrapped.load(engine.folder / "0.pt")
    train(wrapped, model, engine.rank, (3, 4))
    true = sum(
        0.9 ** (4 - step) * flat(model.gradients(rank, step)) / ranks
        for step, ranks in enumerate([4] * 3 + [engine.size] * 2)
        for rank in range(ranks)
    )
    held = flat(wrapped.optimizer.state[p]["momentum_buffer"] for p in model.parameters())
    torch.testing.assert_close(held, true, rtol=0, atol=2e-5)


@cases()
def a_bad_file_is_named_on_every_rank_and_nothing_changes(engine):
    path = engine.folder / "bad.pt"
    model, wrapped = start(engine, "topk")
    train(wrapped, model, engine.rank, range(2))
    before = wrapped.state_dict()

    def edit(change):
        wrapped.save(path)
        if engine.rank == 0:
            change()

    for prepare, message in [
        (lambda: edit(path.unlink), "No such file"),
        (lambda: edit(lambda: path.write_bytes(path.read_bytes()[:900])), "cut short"),
        (lambda: edit(lambda: torch.save(model.state_dict(), path)), "not a file that slimgrad"),
        (lambda: edit(lambda: torch.save(torch.load(path) | {"format": 99}, path)), "Upgrade"),
        (lambda: start(engine, "threshold")[1].save(path), "of method 'threshold'"),
        (lambda: start(engine, "topk", [(3,)])[1].save(path), "another model"),
    ]:
        prepare()
        with pytest.raises(ConfigError, match=f"cannot load {path}: .*{message}"):
            wrapped.load(path)
        assert_same(wrapped.state_dict(), before)
    with pytest.raises(OSError, match=r"bad\.pt"):
        wrapped.save(path / "inside.pt")
    train(wrapped, model, engine.rank, [2])
    assert_replicas_identical(engine, model)


PLAN = launch.plan(
    CASES,
    {("horovod", 2): launch.ALL, ("horovod", 3): None, ("ddp", 2): None, ("ddp", 3): launch.ALL},
)


@pytest.mark.quick(r"ddp-3")
@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
