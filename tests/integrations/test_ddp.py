"""The ways in which scripts use DistributedDataParallel."""

import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from slimgrad import ConfigError
from tests import launch
from tests.models import (
    Network,
    Stream,
    adam,
    assert_replicas_identical,
    assert_same,
    flat,
    seeded,
    sgd,
)

LOSSLESS = "topk:density=1,values=fp32,bucket_size=200"
CASES = {}
cases = partial(launch.register, CASES)


class Real(Network):
    forward = Network.loss


def wrap(model, spec, optimizer=sgd, **options):
    ddp = DistributedDataParallel(model, **{"bucket_cap_mb": 0.001, **options})
    optimizer = optimizer(model)
    return ddp, optimizer, spec and slimgrad.register_ddp_hook(ddp, optimizer, spec)


@cases(
    ({},),
    ({"gradient_as_bucket_view": True},),
    ({"static_graph": True},),
    ({"find_unused_parameters": True},),
    ({"find_unused_parameters": True, "gradient_as_bucket_view": True},),
)
def rebuilt_buckets_no_sync_and_unused_parameters(options, engine):
    def run(spec, **more):
        ddp, optimizer, _ = wrap(
            Real().to(memory_format=torch.channels_last), spec, **options, **more
        )
        for step in range(6):
            optimizer.zero_grad(set_to_none=step != 3)
            used = step not in (2, 3) and (engine.rank + step) % 2
            for last in (True,) if step == 0 else (False, True):
                with nullcontext() if last else ddp.no_sync():
                    ddp(
                        engine.rank, step + 9 * last, used or not ddp.find_unused_parameters
                    ).backward()
            optimizer.step()
        assert_replicas_identical(engine, ddp)
        return flat(ddp.parameters())

    torch.testing.assert_close(run(LOSSLESS), run(None), rtol=0, atol=2e-6)
    assert_same(run("topk:density=0.1"), run("topk:density=0.1", bucket_cap_mb=25))


@cases((False,), (True,))
def a_residual_reaches_a_parameter_that_no_rank_used(view, engine):
    plain = partial(sgd, lr=1, momentum=0)
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": view}
    model = Stream([(50,), (1,)])
    model.forward = lambda first: (
        model.p0.sum() * (engine.rank + 1) if first else model.p1.sum() * 0
    )
    start = model.p0.detach().clone()
    ddp, optimizer, _ = wrap(model, "topk:density=0.2", plain, **options)
    for step in range(7):
        optimizer.zero_grad(set_to_none=step % 2)
        ddp(step == 0).backward()
        optimizer.step()
    torch.testing.assert_close(start - model.p0, torch.full((50,), (engine.size + 1) / 2))


@cases()
def sparse_tied_and_frozen_parameters_and_uneven_inputs(engine):
    def run(spec, uneven):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Embedding(30, 8, sparse=not uneven), *(nn.Linear(8, 8) for _ in range(3))
        )
        model[2].weight = model[1].weight
        model[3].requires_grad_(False)
        ddp, optimizer, _ = wrap(model, spec, partial(sgd, momentum=0))
        with ddp.join(enable=uneven):
            for step in range(3 + engine.rank * uneven):
                optimizer.zero_grad()
                ddp(
                    torch.randint(30, (6,), generator=seeded(engine.rank, step))
                ).square().sum().backward()
                optimizer.step()
        return flat(model.parameters())

    for uneven in (False, True):
        torch.testing.assert_close(run(LOSSLESS, uneven), run(None, uneven), rtol=0, atol=2e-6)


@cases()
def buckets_leave_during_backward(engine):
    ddp, optimizer, hook = wrap(model := Real(), "topk:bucket_size=100")
    seen = []
    model.conv.weight.register_hook(lambda _: seen.append(hook.stats()["bytes_sent"]))
    for step in range(3):
        before = hook.stats()["bytes_sent"]
        ddp(engine.rank, step).backward()
        optimizer.step()
    assert before < seen[-1] < hook.stats()["bytes_sent"]


@cases()
def only_the_process_group_takes_part(engine):
    group = torch.distributed.new_group([0, 1])
    if engine.rank < 2:
        ddp, _, hook = wrap(Real(), "topk", process_group=group)
        ddp(engine.rank, 0).backward()
        assert hook.state_dict()["ranks"] == 2


@cases(({},), ({"static_graph": True},), ({"gradient_as_bucket_view": True},))
def one_method_can_follow_another_in_any_process_group(options, engine):
    group = torch.distributed.new_group([0, 1])
    if engine.rank < 2:
        ddp, optimizer, _ = wrap(Real(), None, process_group=group, **options)
        for spec in ("liec", None, "drift:lead=0", "liec", None):
            hook = spec and slimgrad.register_ddp_hook(ddp, optimizer, spec)
            for step in range(3):
                optimizer.zero_grad(set_to_none=step % 2)
                ddp(engine.rank, step).backward()
                optimizer.step()
            if hook:
                hook.remove()
                assert hook.stats()["steps"] == 3
            torch.distributed.broadcast(first := flat(ddp.parameters()), 0, group)
            assert_same(flat(ddp.parameters()), first)


@cases()
def a_copy_of_the_wrapper_is_stock_and_a_compiled_step_is_followed(engine):
    results = []
    for compiled in (False, True):
        ddp, optimizer, _ = wrap(Real(), "auto:values=fp32", adam)
        take = torch.compile(optimizer.step, backend="eager") if compiled else optimizer.step
        for step in range(3):
            optimizer.zero_grad()
            ddp(engine.rank, step).backward()
            take()
        assert_replicas_identical(engine, ddp)
        results.append(flat(ddp.parameters()))
    torch.testing.assert_close(*results)
    pickled = pickle.dumps(ddp)
    assert b"slimgrad" not in pickled
    assert_same(flat(pickle.loads(pickled).parameters()), results[1])


@cases()
def misuse_is_refused(engine):
    with pytest.raises(ConfigError, match="expected a DistributedDataParallel"):
        slimgrad.register_ddp_hook(model := Real(), sgd(model), "topk")
    with pytest.raises(ConfigError, match="expected the torch optimizer"):
        slimgrad.register_ddp_hook(DistributedDataParallel(Real()), "topk", None)
    with pytest.raises(ConfigError, match=r"none of the trained parameters, such as 'conv\."):
        wrap(Real(), "liec", lambda model: sgd(Real()))
    with pytest.raises(ConfigError, match="LBFGS"):
        wrap(Real(), "drift", lambda model: torch.optim.LBFGS(model.parameters()))
    ddp, _, _ = wrap(Real(), "drift")
    with pytest.raises(ConfigError, match=r"one communication hook.*remove\(\)"):
        slimgrad.register_ddp_hook(ddp, sgd(ddp), "topk")
    with pytest.raises(ConfigError, match="equal numbers of batches"), ddp.join():
        ddp(engine.rank, 0).backward()
    ddp, _, _ = wrap(Real(), "momentum_delta")
    ddp(engine.rank, 0).backward()
    with pytest.raises(RuntimeError, match="no_sync"):
        ddp(engine.rank, 1).backward()


PLAN = launch.plan(CASES, {("ddp", 2): None, ("ddp", 3): launch.ALL})


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
