"""A capture of what needs our Python is refused. Here torch only says that it is capturing."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import slimgrad
from benchmarks.in_process import run_ranks
from benchmarks.launches.device import Device
from slimgrad import ConfigError, kernels
from slimgrad.kernels import cuda, selfcheck
from slimgrad.patching import before_forward
from tests.engines import start
from tests.models import adam, assert_same, flat, train


def capturing():
    yes = dict.fromkeys(("is_initialized", "is_current_stream_capturing"), lambda: True)
    return mock.patch.multiple(torch.cuda, **yes)


@contextmanager
def refused():
    message = "captured in CUDA graphs.* --training.disable_cuda_graphs"
    with capturing(), pytest.raises(ConfigError, match=message):
        yield


@pytest.mark.parametrize("spec", ["auto", "topk", "local_steps"])
def test_each_part_of_a_step_is_refused_and_the_run_goes_on_as_without(spec):
    def rank(transport, captures):
        model, wrapped = start(spec, transport, adam)
        step, optimizer = wrapped.synchronizer.step, wrapped.optimizer

        def try_to_capture(*calls):
            for call in calls if captures else ():
                with refused():
                    call()

        train(wrapped, model, transport.rank, range(2))
        try_to_capture(optimizer.zero_grad, step.before_forward, step.before_accumulating)
        optimizer.zero_grad()
        model.backward(model.gradients(transport.rank, 2))
        try_to_capture(wrapped.synchronize)
        wrapped.synchronize()
        try_to_capture(optimizer.step)
        optimizer.step()
        train(wrapped, model, transport.rank, [3])
        return wrapped.state_dict() | {"stats": 0, "weights": flat(model.parameters())}

    assert_same(*(run_ranks(2, lambda t, c=c: rank(t, c))[0] for c in (True, False)))


def test_an_eager_pass_under_dropit_is_refused_and_leaves_it_working():
    model, x = torch.nn.Sequential(torch.nn.Linear(200, 4)), torch.randn(100, 200)
    slimgrad.apply_dropit(model, 0.9)
    (before,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    with refused():
        model(x)
    assert_same(torch.autograd.grad(model(x).sum(), model[0].weight)[0], before)


@pytest.mark.slow
def test_a_compiler_that_captures_only_its_own_graphs_is_not_refused():
    """As mode="reduce-overhead" does. The hook before the forward pass is that of the adapters."""
    captured = []

    def compiler(graph, _):
        def run(*args):
            captured.append("slimgrad" in graph.code)
            with capturing():
                return graph(*args)

        return make_boxed_func(run)

    def rank(transport):
        model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 4))
        model, wrapped = start("auto", transport, adam, model)
        slimgrad.apply_dropit(model, 0.9)
        before_forward(model, hook := mock.Mock(wraps=wrapped.synchronizer.step.before_forward))
        compiled = torch.compile(model, backend=aot_autograd(fw_compiler=compiler))
        for _ in range(2):
            compiled(torch.randn(100, 200)).sum().backward()
            wrapped.step()
        return hook.call_count, wrapped.stats()["steps"]

    assert run_ranks(1, rank) == [(2, 2)]
    assert captured == [True] * 4  # Both passes of both steps, with DropIT's operators in them.


def test_the_self_check_is_not_captured_and_so_is_not_taken_for_a_failure():
    with refused():
        kernels._triton(torch.device("meta"))


def test_the_self_check_leaves_no_memory_on_the_device():
    """Inductor's warm-up, in which it may run, would raise."""
    given = []

    def note(each):
        given.extend(weakref.ref(x.untyped_storage()) for x in each.args if torch.is_tensor(x))

    def exercise(backend, device):
        data = torch.empty(3, 5000, device=device)
        assert list(selfcheck.exercise(backend, data, (4000, 1000), (torch.float32,)))

    with Device(note), mock.patch.object(selfcheck, "compare", exercise):
        assert kernels._triton(torch.device("meta")) is cuda
    gc.collect()
    assert len(given) > 100
    assert not [each for each in given if each() is not None]
