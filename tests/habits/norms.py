"""Cases about what a script does with its gradients: their norm, and their entries."""

import copy
import threading
import time
from contextlib import ExitStack
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from torch import nn

from slimgrad import ConfigError, patching
from slimgrad.drivers import common_norm
from tests import launch
from tests.comm import journal
from tests.habits.scripts import Regression, scripts
from tests.habits.steps import serving
from tests.habits.weights import local
from tests.models import adam, assert_same, flat, sgd
from tests.nodes.jobs import logged

CASES = {}
cases = partial(launch.register, CASES)

LOSSLESS = "drift:lead=0,density=1,values=fp32"
plain = partial(sgd, momentum=0)


def gradient(script):
    return flat(local(p.grad) for p in script.model.parameters())


def mean_gradient(script, step, weights):
    """What dense training would show, at these weights."""
    model = Regression()
    model.load_state_dict({name: local(p) for name, p in script.model.named_parameters()})
    sum(model(rank, step, weight) for rank, weight in enumerate(weights)).backward()
    return flat(p.grad for p in model.parameters()) / len(weights)


def assert_one_norm(script, wanted):
    """A model this small has a short sketch. tests/drivers/test_summary.py has a larger one."""
    norms = torch.stack(script.ranks.gather(gradient(script).norm()))
    assert norms.max() / norms.min() < 1 + 1e-5
    assert 0.7 < norms[0] / wanted.norm() < 1.3


@cases(*product(["auto", "drift:lead=0", "cser"], [0, 1, 30]))
def all_ranks_see_one_norm_near_that_of_the_mean(spec, heaviest, ranks):
    for make in serving(ranks, spec):
        script, weights = make(spec), [heaviest, *[1] * (ranks.size - 1)]
        for step in range(6):
            script.weights()
            script.backward(step, weights[ranks.rank])
            assert_one_norm(script, mean_gradient(script, step, weights))
            script.step()


@cases(("auto",), ("drift:lead=0",))
def to_look_at_the_norm_changes_nothing(spec, ranks):
    """The optimizer gets the rank's own gradient back, however unlike the others' it is."""
    for make in scripts(ranks):
        script = make(spec)
        seen = []
        own = getattr(script.front, "basic_optimizer", script.optimizer)
        own.register_step_post_hook(lambda *_, s=script, seen=seen: seen.append(gradient(s)))
        wanted = mean_gradient(script, 0, [0] * ranks.rank + [10**ranks.rank]) * (ranks.rank + 1)
        script.backward(0, 10**ranks.rank)
        script.step()
        torch.testing.assert_close(seen[0], wanted, rtol=1e-4, atol=1e-6 * 10**ranks.rank)


@cases()
def clipping_scales_every_rank_alike(ranks):
    """Were each to clip by its own norm, the one with the largest gradient would lose its say."""
    for make in scripts(ranks, "ddp", "fsdp", "horovod"):
        moves = []
        for spec in LOSSLESS, None:
            script = make(spec, plain)
            before = script.weights()
            script.backward(0, 100 if ranks.rank == 0 else 5)
            script.clip()
            script.step()
            moves.append(script.weights() - before)
        assert torch.cosine_similarity(*moves, dim=0) > 1 - 1e-5
        assert 0.7 < moves[0].norm() / moves[1].norm() < 1.3


@cases(("fp32",), ("bf16",), ("fp16",))
def so_does_the_engines_own_clipping(dtype, ranks):
    for make in scripts(ranks, "zero0"):
        moves, config = [], {"fp16": {"enabled": True, "loss_scale": 8}} if dtype == "fp16" else {}
        for spec in LOSSLESS, None:
            script = make(spec, partial(plain, lr=1), dtype=dtype, gradient_clipping=1.0, **config)
            before = script.weights()
            script.backward(0, 100 if ranks.rank == 0 else 5)
            script.step()
            moves.append(script.weights() - before)
        assert torch.cosine_similarity(*moves, dim=0) > 0.999
        assert 0.7 < moves[0].norm() / moves[1].norm() < 1.3


@cases()
def ranks_skip_together_by_the_norm_and_may_leave_out_a_collective(ranks):
    for make in scripts(ranks, "ddp", "fsdp", "horovod"):
        script, taken = make("auto"), 0
        with logged() as lines:
            for step in range(12):
                script.backward(step, 1e3 if (step % 4, ranks.rank) == (1, 1) else 1)
                if gradient(script).norm() > 50:
                    script.optimizer.zero_grad()
                    continue
                script.step()
                script.collective()
                taken += 1
        assert (taken, script.hook.stats()["steps"], lines) == (9, 9, [])
        script.assert_in_step()


@cases()
def gradients_that_accumulate_over_several_reductions_keep_their_weights(ranks):
    for make in scripts(ranks, "ddp", "fsdp", "horovod"):
        ours, stock = make(LOSSLESS, plain), make(None, plain)
        for script in ours, stock:
            for part in range(3):
                script.backward(part, weight=(1 + 9 * (ranks.rank == part)) / 10)
            script.step()
        torch.testing.assert_close(ours.weights(), stock.weights(), rtol=0, atol=1e-6)


@cases()
def so_do_they_with_no_forward_pass_seen_in_between(ranks):
    for make in scripts(ranks, "ddp", "fsdp"):
        ours, stock = make(LOSSLESS, plain), make(None, plain)
        for script in ours, stock:
            script.train(range(2))  # DDP rebuilds its buckets.
            passes = [(ranks.rank, part, 1 if part == ranks.rank else 0.1) for part in range(2)]
            if script.kind == "ddp":  # No hook of the wrapper's sees these.
                losses = (script.front.forward(*each) for each in passes)
            else:
                losses = [script.front(*each) for each in passes]
            for loss in losses:
                loss.backward()
            script.step()
        torch.testing.assert_close(ours.weights(), stock.weights(), rtol=0, atol=1e-6)


@cases((False,), (True,))
def a_forward_pass_before_the_step_changes_nothing(buffers, ranks):
    for make in scripts(ranks, "ddp", "horovod"):
        results = []
        for looks in False, True:
            script = make("auto", buffers=buffers)
            for step in range(6):
                script.backward(step, weight=1 + 30 * ranks.rank)
                if looks:
                    script.front(ranks.rank, -1).item()
                script.clip()
                script.optimizer.zero_grad() if (step, ranks.rank) == (3, 1) else script.step()
            assert script.hook.stats()["steps"] == 6
            results.append(script.weights())
        assert_same(*results)


@cases()
def a_script_that_adds_to_its_gradients_gets_its_own_norm_back(ranks):
    """As for weight decay by hand, which the rank's factor would distort."""

    def decay(script):
        for p in script.model.parameters():
            local(p.grad).add_(local(p), alpha=0.5)

    for make in scripts(ranks, "ddp", "fsdp", "horovod"):
        ours, stock = make(LOSSLESS, plain), make(None, plain)
        with logged() as lines:
            ours.train([0], partial(decay, ours))
        assert sum("adds to its gradients" in line for line in lines) == (ranks.rank == 0)
        stock.model.load_state_dict(ours.model.state_dict())
        for script in ours, stock:
            script.train(range(1, 4), partial(decay, script))
        torch.testing.assert_close(ours.weights(), stock.weights(), rtol=0, atol=1e-6)


@cases(("masks",), ("clamps",), ("scales by layer",), ("scales by row",))
def other_edits_leave_the_norm_common(edit, ranks):
    for make in scripts(ranks, "ddp"):
        script = make("auto")
        for step in range(4):
            script.backward(step)
            assert_one_norm(script, mean_gradient(script, step, [1] * ranks.size))
            for index, p in enumerate(script.model.parameters()):
                if edit == "masks":
                    p.grad.view(-1)[step::2] = 0
                elif edit == "scales by row":
                    p.grad.div_(p.grad.norm(dim=-1, keepdim=True))
                else:
                    p.grad.clamp_(-0.002, 0.002) if edit == "clamps" else p.grad.mul_(index / 3)
            script.step()


@cases()
def with_common_gradients_all_ranks_see_the_same_entries(ranks):
    for make in scripts(ranks):
        script = make("auto:common_gradients=true")
        for step in range(20):
            script.backward(step)
            first, *others = ranks.gather(gradient(script))
            assert all(torch.equal(first, other) for other in others)
            script.step()
        assert script.saving() > 3


@cases(("auto", "topk"), ("auto:common_gradients=false", "adam_residual"))
def adalora_gets_common_gradients_from_the_start(spec, method, ranks):
    for _ in scripts(ranks, "ddp", "horovod"):
        model = nn.Module()
        model.lora_E = nn.ParameterDict({"default": nn.Parameter(torch.ones(200, 1))})
        assert ranks.wrap(spec, model, adam(model)).state_dict()["method"] == method


@cases()
def masks_from_each_ranks_own_gradient_stop_the_job_and_name_the_spec(ranks):
    def prune(spec, make):
        script = make(spec)
        script.train(range(2))
        script.backward(2)
        weight = script.model.body.weight
        mask = weight.grad.abs() > weight.grad.abs().median()
        for step in range(3, 12):
            script.step()
            weight.data.mul_(mask)
            script.backward(step)
        script.step()
        return script

    for make in scripts(ranks, "ddp", "horovod"):
        with pytest.raises(ConfigError, match="auto:common_gradients=true"):
            prune("auto", make)
        prune("auto:common_gradients=true", make).assert_in_step()


@cases()
def an_ordinary_step_starts_no_thread_patches_nothing_and_needs_no_store(ranks):
    for make in scripts(ranks):
        before, script = {*threading.enumerate()}, make("auto")
        script.train(range(4))
        # The watchdog's, which sleeps.
        assert [thread.name for thread in {*threading.enumerate()} - before] == ["slimgrad"]
        synchronizer = _synchronizer(script)
        channel = type(synchronizer.context.engine.side_channel)
        unused = [(threading.Thread, "start"), (patching._Patch, "__init__")]
        with ExitStack() as stack:
            calls = [
                stack.enter_context(mock.patch.object(*each))
                for each in (*unused, (channel, "post"), (channel, "read"))
            ]
            script.train(range(4, 30))
        assert [call.call_count for call in calls] == [0] * 4


@cases()
def a_step_waits_for_three_round_trips_or_for_two_on_two_nodes(ranks):
    """Collectives that are all under way before the first is awaited take one between them."""
    for make in scripts(ranks):
        script = make("auto")
        script.train(range(4))
        transport, trips, started = _synchronizer(script).meter.transport, [0], []

        def noting(stock, *args, trips=trips, started=started):
            arrival, after = stock(*args), trips[0]
            started.append(args[0])

            def wait():
                trips[0] = max(trips[0], after + 1)
                return arrival()

            return wait

        names, before = ("all_reduce", "all_gather", "all_to_all"), _collectives(script)
        with mock.patch.multiple(
            transport, **{name: partial(noting, getattr(transport, name)) for name in names}
        ):
            script.train([4])
        assert trips[0] == (2 if ranks.size == 2 else 3), started
        # The adapter adds none. One is for the count, and a gather may go as an all-to-all.
        assert _collectives(script) - before == len(set(started)) + 1, started


@cases()
def a_local_step_waits_for_no_other_rank(ranks):
    for make in scripts(ranks, "ddp", "horovod", "zero0"):
        script = make("local_steps:period=12,ramp=0")
        script.train(range(3))
        for turn in range(ranks.size):  # All but one wait in the collective meanwhile.
            if turn == ranks.rank:
                script.train(range(3, 8))
            script.collective()
        assert script.hook.stats()["steps"] == 8


@cases()
def a_second_thread_of_backward_waits_until_the_gradients_are_the_ranks_own(ranks):
    """Autograd has a thread for each device."""
    for make in scripts(ranks, "ddp", "horovod"):
        script, inside, stock = make("auto"), threading.Event(), common_norm.scale
        script.train(range(3))
        first, second = script.model.body.bias, script.model.head.bias
        twin = copy.deepcopy(script.model)
        twin(ranks.rank, 3, weight := 1 + 9 * ranks.rank).backward()
        script.backward(3, weight)

        def slowly(*args, inside=inside, stock=stock, **options):
            inside.set()
            time.sleep(0.2)
            stock(*args, **options)

        with mock.patch.object(common_norm, "scale", slowly):
            (thread := threading.Thread(target=first.sum().backward)).start()
            assert inside.wait(10)
            second.sum().backward()
            thread.join()
        torch.testing.assert_close(second.grad, twin.head.bias.grad + 1)
        if script.kind == "horovod":
            script.optimizer.synchronize()
        script.step()


def _collectives(script):
    """Start one more, and count all so far. Horovod numbers its handles."""
    if script.kind != "horovod":
        script.collective()
        return len(journal.CALLS)
    script.ranks.hvd.synchronize(handle := script.ranks.hvd.allreduce_async(torch.ones(1)))
    return handle


def _synchronizer(script):
    if script.kind == "zero0":
        return script.hook.synchronizer
    return getattr(script.hook, "_synchronizer", None) or script.hook.stats.__self__._synchronizer
