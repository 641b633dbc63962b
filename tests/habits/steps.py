"""Cases about a script's steps: skipped, clipped, taken back, accumulated, and saved."""

import copy
import time
import warnings
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from slimgrad.checkpoint import saver
from slimgrad.comm import watchdog
from slimgrad.kernels import readback
from tests import launch
from tests.habits.scripts import Regression, scripts
from tests.models import assert_same, flat, sgd
from tests.nodes.jobs import logged

CASES = {}
cases = partial(launch.register, CASES)

LOCAL = "auto", "drift", "cser", "liec:period=3"


def serving(ranks, spec):
    """FSDP takes only the methods that run over nodes."""
    unable = spec.startswith(("cser", "liec")) or spec == "drift"
    return scripts(ranks, "ddp", "horovod", "zero0", *["fsdp"] * (not unable))


@cases(*product(LOCAL, ["optimizer", "model"]))
def a_rank_that_skips_takes_the_others_update(spec, zeroing, ranks):
    for make in serving(ranks, spec):
        script = make(spec)
        with logged() as lines:
            for step in range(9):
                script.backward(step)
                if ranks.rank == step % ranks.size and step < 7:
                    getattr(script, zeroing).zero_grad()
                else:
                    script.step()
        assert sum("have skipped a step that others took" in line for line in lines) == (
            ranks.rank == 0
        )
        script.assert_in_step()
        assert script.hook.stats()["steps"] == 9


@cases()
def a_rank_that_skips_adds_nothing(ranks):
    for make in scripts(ranks):
        spec = "drift:lead=0,density=1,values=fp32"
        ours, stock = (make(each, partial(sgd, momentum=0)) for each in (spec, None))
        for step in range(4):
            skips = ranks.rank == step % ranks.size
            ours.backward(step, weight=1e6 if skips else 1)
            ours.optimizer.zero_grad() if skips else ours.step()
            stock.backward(step, weight=0 if skips else 1)
            stock.step()
            torch.testing.assert_close(ours.weights(), stock.weights(), rtol=0, atol=1e-6)


impatient = mock.patch.multiple(watchdog, _PERIOD=0.05, _PATIENCE=2)


@cases(*((spec,) for spec in LOCAL))
@impatient
def a_rank_that_skips_may_clear_its_gradients_and_go_to_a_collective(spec, ranks):
    for make in serving(ranks, spec):
        script = make(spec)
        for step in range(6):
            script.backward(step)
            script.optimizer.zero_grad() if (step, ranks.rank) == (2, 1) else script.step()
            script.collective()
        script.assert_in_step()


@cases(*product(["auto", "liec"], [False, True]))
@impatient
def a_late_rank_changes_no_bit(spec, runs_ahead, ranks):
    """It is late by many times the wait after which a deadlock is looked for."""
    for make in serving(ranks, spec):
        results = []
        for delay in 0, 0.4:
            with mock.patch.object(readback, "runs_ahead", return_value=runs_ahead):
                script = make(spec)
                for step in range(4):
                    late = delay * (step % 3 == 0 and ranks.rank == step % ranks.size)
                    script.train([step], partial(time.sleep, late))
            results.append(script.weights())
        assert_same(*results)


@cases((False,), (True,))
@impatient
def ranks_that_have_disagreed_on_a_skip_may_be_slow_or_evaluate_alone(buffers, ranks):
    for make in scripts(ranks):
        script = make("auto", buffers=buffers)
        for step in range(5):
            script.backward(step)
            script.optimizer.zero_grad() if (step, ranks.rank) == (1, 1) else script.step()
            if ranks.rank == step % ranks.size:
                time.sleep(0.3)
                if script.kind != "fsdp":
                    script.model(0, 0)
            script.collective()
        script.assert_in_step()


@cases(("send",), ("monitored_barrier",), ("evaluate",))
@impatient
def a_rank_that_skips_may_go_on_to_calls_that_ranks_make_unequally(call, ranks):
    for make in scripts(ranks, "ddp"):
        script = make("auto", buffers=call == "evaluate")
        for step in range(6):
            script.backward(step)
            time.sleep(0.3 * (ranks.rank == 0 and step > 3))
            script.optimizer.zero_grad() if (step, ranks.rank) == (2, 1) else script.step()
            time.sleep(0.3 * (ranks.rank == 0 and step in (2, 3)))
            if call == "monitored_barrier":
                torch.distributed.monitored_barrier()
            elif call == "send" and ranks.rank:
                torch.distributed.send(torch.ones(1), 0)
            elif call == "send":
                for _ in range(ranks.size - 1):
                    torch.distributed.recv(torch.ones(1))
            elif ranks.rank == 0 and step in (2, 3):
                with torch.no_grad():  # Its broadcast of buffers meets the others' next pass.
                    script.front(0, 0)
        script.assert_in_step()


@cases()
@impatient
def a_late_rank_is_no_deadlock_whatever_it_has_sent(ranks):
    for make in scripts(ranks, "ddp"):
        script = make("auto")
        for step in range(3):
            script.backward(step)
            if ranks.rank:
                torch.distributed.send(torch.ones(1), 0)
            for _ in range(ranks.size - 1 if ranks.rank == 0 else 0):
                torch.distributed.recv(torch.ones(1))
            time.sleep(0.4 * (ranks.rank == 0))
            script.step()
        script.assert_in_step()


@cases()
@impatient
def a_rank_that_skips_catches_up_on_all_models_of_its_optimizer(ranks):
    for _ in scripts(ranks, "ddp"):
        models = torch.nn.ModuleList(DistributedDataParallel(Regression()) for _ in range(2))
        optimizer = torch.optim.AdamW(models.parameters())
        hooks = [slimgrad.register_ddp_hook(model, optimizer, "auto") for model in models]
        for step in range(5):
            loss = sum(model(ranks.rank, step) for model in models)
            optimizer.zero_grad()
            loss.backward()
            if (step, ranks.rank) != (2, 1):
                optimizer.step()
        assert [hook.stats()["steps"] for hook in hooks] == [5, 5]
        assert_same(*ranks.gather(flat(models.parameters()))[:2])


@cases()
def a_hook_that_is_registered_in_a_closure_exchanges_that_step(ranks):
    for make in scripts(ranks, "ddp"):
        early, late = make("auto"), make(None)

        def closure(script=late):
            script.hook = slimgrad.register_ddp_hook(script.front, script.optimizer, "auto")
            script.backward(0)

        late.optimizer.step(closure)
        early.train([0])
        late.assert_in_step()
        torch.testing.assert_close(late.weights(), early.weights())


@cases()
def auto_keeps_nothing_of_gradients_that_are_dropped_as_a_habit(ranks):
    """As a GAN's discriminator drops those of the generator's loss."""
    for make in scripts(ranks, "ddp", "horovod"):
        script = make("auto:common_gradients=true", sgd)
        with pytest.warns(UserWarning, match="then dropped"):  # noqa: PT031
            for step in range(5):
                script.train([step])
                script.backward(step, weight=-1)
                script.optimizer.zero_grad()
        assert script.method() == "none"


@cases()
def a_step_that_all_skip_is_not_counted(ranks):
    for make in scripts(ranks):
        script = make("auto")
        with logged() as lines:
            for step in range(15):
                script.backward(step)
                script.optimizer.zero_grad() if (step + 1) % 5 else script.step()
        assert not lines
        assert script.hook.stats()["steps"] == 3


FEEDING_BACK = "auto", "topk:two_way=true", "threshold", "momentum_delta", "liec"


def after_an_outlier(make, spec, remedy, **config):
    """Return the score a little later, over that of a run that never met it."""
    scores = []
    for weight in 1, 1e5:
        script = make(spec, partial(sgd, momentum=0.5), **config)
        clip = script.clip if remedy == "clip" and not config else lambda: None
        script.train(range(30), clip)
        kept = copy.deepcopy([script.model.state_dict(), script.optimizer.state_dict()])
        script.backward(30, weight)
        clip()
        script.optimizer.zero_grad() if remedy == "skip" else script.step()
        if remedy == "go back":
            script.model.load_state_dict(kept[0])
            script.optimizer.load_state_dict(kept[1])
        script.train(range(31, 50), clip)
        scores.append(script.score())
    return scores[1] / scores[0]


@cases(*product(FEEDING_BACK, ["clip"]), ("auto", "skip"), ("auto", "go back"))
def an_outlier_is_gone_when_the_script_is_rid_of_it(spec, remedy, ranks):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gradients were synchronized")  # Of the usual one.
        for make in serving(ranks, spec):
            assert after_an_outlier(make, spec, remedy) < 1.5


@cases((1,), (2,), (3,))
def the_engine_clips_an_outlier_out_of_the_residual(stage, ranks):
    from tests.ds_plugins.running import synchronizer
    from tests.habits.scripts import Script

    for _ in scripts(ranks, "zero0"):
        script = Script(f"zero{stage}", ranks, "auto", sgd, gradient_clipping=1.0)
        norms = []
        for step in range(22):
            script.backward(step, weight=1e5 if step == 20 else 1)
            script.step()
            residual = synchronizer(script.front).state_dict()["state"]["residual"]
            norms.append(flat(residual.values()).norm())
        assert max(norms[20:]) < 3 * norms[19]


@cases()
def clipping_in_every_step_leaves_the_residual_alone(ranks):
    for make in scripts(ranks):
        script = make("topk", sgd)
        script.train(range(10))
        script.backward(10)
        before = script.hook.state_dict()["state"]
        torch.nn.utils.clip_grad_norm_(script.model.parameters(), 1e-3)
        script.step()
        assert_same(script.hook.state_dict()["state"], before)


@cases(("topk",), ("auto",), ("liec",))
def backward_passes_without_no_sync_make_one_step(spec, ranks):
    for make in scripts(ranks, "ddp", *["fsdp"] * (spec != "liec")):
        ours, stock = make(f"{spec}:warmup_steps=3"), make(None)
        for step in range(4):
            for script in ours, stock:
                for part in range(3):
                    script.backward(3 * step + part)
                script.step()
            assert ours.hook.stats()["steps"] == step + 1
            assert torch.allclose(ours.weights(), stock.weights(), atol=1e-5) == (step < 3)


@cases()
def a_few_entries_travel_dense(ranks):
    for _ in scripts(ranks, "ddp", "horovod"):
        from tests.models import Stream, train

        results = []
        for spec in "auto:momentum=keep", None:
            model = Stream([(3,), (1,)])
            train(ranks.wrap(spec, model, sgd(model)), model, ranks.rank, range(3))
            results.append(flat(model.parameters()))
        torch.testing.assert_close(*results)


@cases(("drift",), ("cser",), ("liec",), ("auto",))
def a_mask_holds_and_one_ranks_running_average_changes_nothing(spec, ranks):
    for make in scripts(ranks, "ddp", "horovod", "zero0"):
        results = []
        for averages in False, ranks.rank == 0:
            script = make(spec)
            weight, twin = script.model.body.weight, type(script.model)()
            for step in range(12):
                script.train([step])
                with torch.no_grad():
                    weight[::2] = 0
                    if averages:
                        twin.body.weight.lerp_(weight, 0.1)
                        twin.eval().to("cpu").state_dict()
            assert not script.model.eval().state_dict()["body.weight"][::2].any()
            script.assert_in_step()
            results.append(script.weights())
        assert_same(*results)


@cases()
@mock.patch.object(saver, "_ALONE", 0.3)
def saving_on_rank_0_alone_is_an_error_that_says_so(ranks):
    for make in scripts(ranks, "ddp", "fsdp", "horovod"):
        script = make("auto")
        script.train(range(2))
        if ranks.rank == 0:
            with pytest.raises(RuntimeError, match="Call it on every rank"):
                script.hook.save(ranks.folder / "alone.pt")
        ranks.gather(torch.zeros(1))
        script.train(range(2, 4))
        script.assert_in_step()
