"""The ways in which scripts use hvd.DistributedOptimizer, on real ranks."""

import copy
import logging
import pickle
import time
import warnings
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from unittest import mock

import horovod.torch as hvd
import pytest
import torch
from horovod.torch.compression import Compressor
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import hvd_compress
from slimgrad import ConfigError
from tests import launch
from tests.models import (
    Network,
    Stream,
    assert_replicas_identical,
    assert_same,
    flat,
    seeded,
    sgd,
    train,
)

pytestmark = pytest.mark.slow

LOSSLESS = "topk:density=1,values=fp32,bucket_size=200"
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def as_in_stock(script):
    """A lossless spec must give stock Horovod's weights, and a lossy one identical replicas."""

    def compare(engine):
        stock, lossless, lossy = (
            script(partial(engine.wrap, spec), engine.rank)
            for spec in (None, LOSSLESS, "topk:density=0.1,bucket_size=200")
        )
        expected = flat(stock.parameters())
        torch.testing.assert_close(flat(lossless.parameters()), expected, rtol=0, atol=2e-6)
        assert_replicas_identical(engine, lossy)
        assert not torch.allclose(flat(lossy.parameters()), expected, rtol=0, atol=1e-4)

    CASES[script.__name__] = compare
    return script


def with_options(name, **options):
    def script(wrap, rank):
        model = Network()
        train(wrap(model, sgd(model, lr=0.02), **options), model, rank, range(5))
        return model

    script.__name__ = name
    as_in_stock(script)


with_options("default_options")
with_options("op_sum", op=hvd.Sum)
with_options("groups", groups=2)
with_options("predivide_factor", gradient_predivide_factor=4.0)


@as_in_stock
def adam(wrap, rank):
    model = Network()
    train(wrap(model, torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)), model, rank, range(5))
    return model


@as_in_stock
def branch_unused_on_some_ranks_and_steps(wrap, rank):
    model = Network()
    optimizer = wrap(model, sgd(model)).optimizer
    for step in range(6):
        optimizer.zero_grad()
        if (rank, step) != (1, 4):  # And once no backward pass at all.
            model.loss(rank, step, branch=step != 2 and (rank + step) % 2).backward()
        optimizer.step()
    return model


@as_in_stock
def accumulation_that_ends_part_way(wrap, rank):
    model = Network()
    optimizer = wrap(model, sgd(model, lr=0.01), backward_passes_per_step=3).optimizer
    for step, passes in enumerate([3, 3, 2, 3, 1]):
        model.zero_grad(set_to_none=False)
        for i in range(passes):
            model.loss(rank, 3 * step + i).backward()
        optimizer.step()
    return model


def clipped(wrap, rank, skip):
    model = Network()
    optimizer = wrap(model, sgd(model)).optimizer
    for step in range(5):
        optimizer.zero_grad()
        model.loss(rank, step).backward()
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        with optimizer.skip_synchronize() if skip else warnings.catch_warnings(record=True):
            optimizer.step()
    return model


@case
def drift_follows_clipping_and_accumulation(engine):
    """With everything sent, it is the mean of the steps that the ranks would take alone."""
    model, plain = Network(), Network()
    spec = "drift:density=1,values=fp32"
    optimizer = engine.wrap(
        spec, model, sgd(model, momentum=0), backward_passes_per_step=2
    ).optimizer
    for step in range(4):
        for network in (model, plain):
            network.zero_grad()
            for half in (0, 10):
                network.loss(engine.rank, step + half).backward()
        optimizer.synchronize()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        with optimizer.skip_synchronize():
            optimizer.step()
        for p in plain.parameters():
            p.data -= 0.05 * hvd.allreduce(p.grad) * min(0.5 / norm, 1)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=2e-6)


@as_in_stock
def clipping(wrap, rank):
    return clipped(wrap, rank, skip=True)


@case
def ordinary_steps_give_no_warning(engine):
    for spec in ("topk", "liec", "drift:lead=0"):
        model = Network()
        wrapped = engine.wrap(spec, model, sgd(model))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(wrapped, model, engine.rank, range(3))
        wrapped.remove()
        assert not caught, caught[0]


@case
def a_second_synchronize_changes_nothing(engine):
    once, twice = (clipped(partial(engine.wrap, "topk"), engine.rank, s) for s in (True, False))
    assert_same(once.state_dict(), twice.state_dict())


@as_in_stock
def two_optimizers(wrap, rank):
    model = Network()
    optimizers = [wrap(model, sgd(part)).optimizer for part in (model.conv, model.head)]
    for step in range(4):
        model.zero_grad()
        model.loss(rank, step).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


@as_in_stock
def tied_frozen_and_sparse_parameters(wrap, rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 8, sparse=True), *(nn.Linear(8, 8) for _ in range(3)))
    model[2].weight = model[1].weight
    model[3].requires_grad_(False)
    optimizer = wrap(model, sgd(model, momentum=0)).optimizer
    for step in range(4):
        optimizer.zero_grad()
        model(torch.randint(30, (6,), generator=seeded(rank, step))).square().sum().backward()
        optimizer.step()
        assert model[0].weight.grad.is_sparse
        assert model[3].weight.grad is None
    return model


@case
def gradients_that_share_memory_are_not_mixed_up(engine):
    def run(shared):
        model = Stream([(50,)] * 3)
        wrapped = engine.wrap("topk:density=0.1,bucket_size=50", model, sgd(model))
        for step in range(4):
            wrapped.optimizer.zero_grad()
            gradient = model.gradients(engine.rank, step)[0]
            if shared:  # Autograd hands all three a view of one tensor.
                (sum(p.view(1, 50) for p in model.parameters()) * gradient).sum().backward()
            else:
                model.backward([gradient] * 3)
            wrapped.step()
        return model.state_dict()

    assert_same(run(shared=True), run(shared=False))


@case
def parameters_that_join_later_are_reduced(engine):
    model, plain = Network(), Network()
    optimizers = []
    for network in (model, plain):
        network.conv.requires_grad_(False)
        optimizers.append(sgd(nn.ModuleList([network.conv, network.norm, network.branch])))
    optimizers[0] = engine.wrap(LOSSLESS, model, optimizers[0]).optimizer
    for step in range(6):
        for network, optimizer in zip((model, plain), optimizers, strict=True):
            network.conv.requires_grad_(step >= 2)
            if step == 4:
                group = {"params": network.head.parameters(), "lr": 0.05, "momentum": 0.9}
                optimizer.add_param_group(group)
            network.zero_grad()
            ranks = [engine.rank] if network is model else range(engine.size)
            (sum(network.loss(rank, step) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=2e-6)


@case
def only_the_process_set_takes_part(engine):
    members = [0, 2] if engine.size == 3 else [1]
    process_set = hvd.add_process_set(members)
    weights = []
    for spec in (None, LOSSLESS, LOSSLESS + ",two_way=true"):
        model = Network()
        train(
            engine.wrap(spec, model, sgd(model), process_set=process_set),
            model,
            engine.rank,
            range(4),
        )
        weights.append(flat(model.parameters()))
    hvd.barrier()
    hvd.remove_process_set(process_set)
    torch.testing.assert_close(weights[1:], weights[:1] * 2, rtol=0, atol=2e-6)


@case
def buckets_leave_during_backward(engine):
    model = Network()
    wrapped = engine.wrap("topk:bucket_size=100", model, sgd(model))
    train(wrapped, model, engine.rank, [0])
    before, seen = wrapped.stats()["bytes_sent"], []
    model.conv.weight.register_hook(lambda _: seen.append(wrapped.stats()["bytes_sent"]))
    train(wrapped, model, engine.rank, [1])
    assert before < seen[0] < wrapped.stats()["bytes_sent"]


@case
def fp16_sums_do_not_overflow(engine):
    model = Stream([(5,)]).half()
    wrapped = engine.wrap("fp16", model, sgd(model))
    model.p0.backward(torch.full((5,), 60000.0).half())
    wrapped.synchronize()
    assert model.p0.grad.tolist() == [60000.0] * 5


@case
def classes_match_their_specs(engine):
    for cls, settings, spec in [
        (hvd_compress.TopK, {"density": 0.1}, "topk:density=0.1"),
        (hvd_compress.Threshold, {"threshold": 2}, "threshold:threshold=2"),
        (hvd_compress.LIEC, {"codec": "sign", "period": 2}, "liec:period=2"),
        (hvd_compress.MomentumDelta, {"predictor": "linear"}, "momentum_delta:predictor=linear"),
        (hvd_compress.Drift, {}, "drift"),
        (
            hvd_compress.TopK,
            {"density": 0.2, "values": "int8", "two_way": True},
            "auto:common_gradients=true",
        ),
        (hvd_compress.CSER, {"period": 2}, "cser:period=2"),
        (hvd_compress.SignSGD, {"beta": 0.5}, "signsgd:beta=0.5"),
        (hvd_compress.CO3, {"values": "fp8"}, "co3:values=fp8"),
    ]:
        first, second = Stream(), Stream()
        wrapped = engine.wrap(spec, first, sgd(first))
        train(wrapped, first, engine.rank, range(4))
        optimizer = sgd(second)
        compression = cls(optimizer, **settings)
        assert isinstance(compression, Compressor)
        named = second.named_parameters()
        wrapped.optimizer = hvd.DistributedOptimizer(optimizer, named, compression=compression)
        wrapped.step = wrapped.optimizer.step
        train(wrapped, second, engine.rank, range(4))
        assert_same(first.state_dict(), second.state_dict())
        assert_same(wrapped.state_dict(), compression.state_dict())


@case
def state_loads_before_wrapping_and_without_names(engine):
    def build(state=None):
        model = Stream()
        optimizer = sgd(model)
        compression = copy.deepcopy(hvd_compress.TopK(optimizer))  # As launchers do.
        if state:
            compression.load_state_dict(state)
        return model, compression, hvd.DistributedOptimizer(optimizer, compression=compression)

    model, compression, optimizer = build()
    model.backward(model.gradients(engine.rank, 0))
    optimizer.step()
    assert_same(build(compression.state_dict())[1].state_dict(), compression.state_dict())


@case
def misuse_is_refused(engine):
    model = Network()
    with pytest.raises(ConfigError, match="Adasum"):
        engine.wrap("topk", model, sgd(model), op=hvd.Adasum)
    with pytest.raises(ConfigError, match="'haed' matches no parameter"):
        engine.wrap("topk:exclude=haed", model, sgd(model))
    with pytest.raises(ConfigError, match="expected the torch optimizer"):
        hvd_compress.TopK(model)
    with pytest.raises(ConfigError, match="did you mean 'density'"):
        hvd_compress.TopK(sgd(model), densty=0.1)
    with pytest.raises(ConfigError, match=r"optimizer is AdamW\. Use auto"):
        hvd_compress.MomentumDelta(torch.optim.AdamW(model.parameters()))
    with pytest.raises(ConfigError, match=r"without momentum\. Use topk"):
        hvd_compress.MomentumDelta(sgd(model, momentum=0))
    compression = hvd_compress.TopK(sgd(model))
    with pytest.raises(ConfigError, match="not on a single tensor"):
        hvd.allreduce(torch.ones(3), compression=compression)
    hvd.DistributedOptimizer(sgd(model), compression=compression)
    second = hvd.DistributedOptimizer(sgd(other := Network()), compression=compression)
    with pytest.raises(ConfigError, match="make one for each"):
        second.step()
    assert_same(other.state_dict(), Network().state_dict())


@contextmanager
def liec_between_rounds(engine):
    """Give a model whose replicas differ, and their mean."""
    model = Network()
    wrapped = engine.wrap("liec:period=50", model, sgd(model))
    train(wrapped, model, engine.rank, range(3))
    replicas = engine.gather(flat(model.parameters()))
    assert (replicas[0] - replicas[1]).abs().max() > 1e-3
    yield model, wrapped, sum(replicas) / engine.size
    wrapped.average_parameters()
    assert_replicas_identical(engine, model)


def one_rank_gets_the_mean(look, others, engine):
    with liec_between_rounds(engine) as (model, wrapped, mean):
        if engine.rank == 0:
            seen = flat(look(model))
        if others == "wait":
            hvd.barrier()
        else:
            train(wrapped, model, engine.rank, range(3, 5))
    if engine.rank == 0:
        torch.testing.assert_close(seen, mean, rtol=0, atol=1e-6)


for name, look in {
    "eval": lambda model: model.eval().parameters(),
    "state_dict": lambda model: model.state_dict().values(),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)).parameters(),
    "deepcopy": lambda model: copy.deepcopy(model).parameters(),
}.items():
    for others in ("wait", "train"):
        CASES[f"liec_gives_one_rank_the_mean[{name},others {others}]"] = partial(
            one_rank_gets_the_mean, look, others
        )


@case
def liec_ranks_take_up_a_mean_that_another_asked_for(engine):
    with liec_between_rounds(engine) as (model, wrapped, mean):
        if engine.rank == 0:
            model.eval()
        wrapped.optimizer.param_groups[0]["lr"] = 0.0
        train(wrapped, model, engine.rank, [3])
        after = flat(model.parameters())
    torch.testing.assert_close(after, mean, rtol=0, atol=1e-6)


@case
def liec_leaves_loaded_weights_alone(engine):
    with liec_between_rounds(engine) as (model, _, _):
        best = Network().state_dict()
        time.sleep(0.5 * engine.rank)
        model.load_state_dict(best)
        assert_same(dict(model.eval().state_dict()), dict(best))


@case
def liec_does_not_upset_unnamed_collectives(engine):
    with liec_between_rounds(engine) as (model, wrapped, _):
        for step in range(12):
            train(wrapped, model, engine.rank, [step])
            time.sleep(0.25 * (step % engine.size == engine.rank))  # Beats fall in between.
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == engine.size


@case
def liec_keeps_edits_and_new_layers_after_one_rank_has_saved(engine):
    model = Network()
    model.conv.requires_grad_(False)
    wrapped = engine.wrap("liec", model, sgd(model))
    train(wrapped, model, engine.rank, range(3))
    if engine.rank == 0:
        model.state_dict()
        model.head.weight.data.fill_(3)
    hvd.broadcast_parameters(list(model.head.named_parameters()), root_rank=0)
    model.conv.requires_grad_(True)
    wrapped.optimizer.param_groups[0]["lr"] = 0.0
    train(wrapped, model, engine.rank, [3])
    assert_replicas_identical(engine, model)
    wrapped.average_parameters()
    assert (model.head.weight == 3).all()


@case
def liec_averages_parts_that_are_evaluated_one_by_one_after_a_dropped_step(engine):
    model = Stream([(100,)] * 3)
    parts = [nn.ParameterList([p]) for p in model.parameters()]
    wrapped = engine.wrap("liec", model, sgd(model))
    train(wrapped, model, engine.rank, range(2))
    model.backward(model.gradients(engine.rank, 2))
    wrapped.synchronize()
    with pytest.warns(UserWarning, match="dropped without optimizer.step"):
        wrapped.optimizer.zero_grad()
    for part in parts:
        part.eval()
    assert_replicas_identical(engine, model)


@case
def parameters_without_hooks_are_reduced_after_a_skipped_step(engine):
    model = Stream().requires_grad_(False)
    wrapped = engine.wrap("topk", model, sgd(model))
    model.requires_grad_(True)
    model.backward([gradient / 0 for gradient in model.gradients(engine.rank, 0)])
    wrapped.synchronize()
    train(wrapped, model, engine.rank, [1])
    assert_replicas_identical(engine, model)


@case
def liec_warns_once_when_averaging_undoes_the_saving(engine):
    logging.getLogger("slimgrad").addHandler(handler := BufferingHandler(100))
    with liec_between_rounds(engine) as (model, wrapped, _):
        before = wrapped.stats()["bytes_sent"]
        model.norm.eval()
        assert wrapped.stats()["bytes_sent"] == before
        for step in range(25):
            train(wrapped, model, engine.rank, [step])
            model.eval()
    logging.getLogger("slimgrad").removeHandler(handler)
    assert sum("averaged after every step" in r.getMessage() for r in handler.buffer) == 1


@case
def code_within_a_step_that_synchronizes_sees_one_norm(engine):
    model, norms = Stream(), []
    optimizer = engine.wrap("auto", model, torch.optim.Adam(model.parameters())).optimizer

    def look(*_):
        norms.append(flat(p.grad for p in model.parameters()).norm())

    def wrap_synchronize(look):
        stock = optimizer.synchronize
        return mock.patch.object(optimizer, "synchronize", side_effect=lambda: (stock(), look()))

    ways = optimizer.register_step_pre_hook, register_optimizer_step_pre_hook, wrap_synchronize
    for step, install in enumerate(ways):
        optimizer.zero_grad()
        model.backward([g * 3**engine.rank for g in model.gradients(engine.rank, step)])
        norms.clear()
        with install(look):
            optimizer.step()
        seen = torch.stack(engine.gather(norms[-1]))
        assert seen.max() / seen.min() < 1 + 1e-5, install


PLAN = launch.plan(CASES, {("horovod", 2): None, ("horovod", 3): launch.ALL})


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
