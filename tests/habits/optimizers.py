"""Cases about a script's optimizers: several, replaced, unknown, or none at all."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from slimgrad import ConfigError
from tests import launch
from tests.habits.scripts import scripts
from tests.models import adam, assert_same, sgd
from tests.nodes.jobs import logged

CASES = {}
cases = partial(launch.register, CASES)

LOSSLESS = "drift:lead=0,density=1,values=fp32,decay=1,momentum=keep"


class Anchored(torch.optim.Optimizer):
    """It keeps weights of its own, and writes the parameters from those."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            own = self.state[p].setdefault("z", p.detach().clone())
            p.lerp_(own.sub_(p.grad, alpha=0.05), 0.5)


class Lookahead(torch.optim.Optimizer):
    """As most are written: it never calls Optimizer.__init__."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.slow = [p.detach().clone() for p in inner.param_groups[0]["params"]]
        self.zero_grad = inner.zero_grad

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for slow, p in zip(self.slow, self.param_groups[0]["params"], strict=True):
            p.copy_(slow.lerp_(p, 0.8))


def two(make, model):
    return [make(model.body), make(model.head)]


@cases((LOSSLESS,), ("drift:density=1,values=fp32,momentum=keep",), ("liec:period=1",))
def a_list_of_optimizers_equals_stock_when_nothing_is_lost(spec, ranks):
    for make in scripts(ranks, "ddp", *["fsdp"] * (spec == LOSSLESS)):
        ours, stock = (make(each, partial(two, sgd)) for each in (spec, None))
        for script in ours, stock:
            script.train(range(6))
        torch.testing.assert_close(ours.weights(), stock.weights(), rtol=0, atol=1e-5)
        assert ours.hook.stats()["steps"] == 6


# By block, each exchange also has the rates of 4 parameters, and a sample of 32 entries.
@cases(("drift:lead=0,outer_rate=measured", 0), ("auto", 4 * 12 + 32 * 8))
def two_optimizers_send_no_more_than_one_and_resume_exactly(spec, beside, ranks):
    for make in scripts(ranks, "ddp", "fsdp"):
        one, script, resumed = make(spec), *(make(spec, partial(two, adam)) for _ in "ab")
        for each in one, script:
            each.train(range(12))
        sent = [each.hook.stats()["bytes_sent"] / 12 for each in (one, script)]
        assert sent[1] < sent[0] + 2 * 2 * 32 + beside  # One more bucket has its own headers.
        script.hook.save(path := ranks.folder / "two.pt")
        resumed.model.load_state_dict(script.model.state_dict())
        resumed.hook.load(path)
        for each in script, resumed:
            each.train(range(12, 16))
        assert_same(resumed.weights(), script.weights())
        with pytest.raises(ConfigError, match="the same optimizers as before"):
            one.hook.load(path)


@cases(("auto",), ("drift",), ("liec",), ("topk",))
def an_optimizer_that_slimgrad_was_not_given_is_followed(spec, ranks):
    for make in scripts(ranks, "ddp", "zero0", *["fsdp"] * (spec in ("auto", "topk"))):
        script = make(spec, lambda model: adam(model.body))
        head, start = adam(script.model.head), script.score()
        for step in range(30):
            script.backward(step, weight=100)
            script.clip()
            if script.kind == "zero0":  # The engine drops all gradients after its step.
                head.step()
            script.step()
            head.step()
            head.zero_grad()
        script.assert_in_step()
        assert script.score() < 0.8 * start
        assert script.saving() > 5  # The head alone is a fifth of the model.


@cases()
def a_replaced_optimizer_is_let_go_and_auto_chooses_again(ranks):
    for make in scripts(ranks, "ddp", "fsdp"):
        script = make("auto", sgd)
        script.train(range(3))
        for new, method in [
            (adam, "adam_residual"),
            (partial(adam, amsgrad=True), "adam_residual"),
            (lambda model: torch.optim.NAdam(model.parameters()), "drift"),
            (sgd, "sgd_residual"),
        ]:
            old, script.optimizer = weakref.ref(script.optimizer), new(script.model)
            script.train(range(5))
            script.assert_in_step()
            assert script.method() == method
            gc.collect()
            assert old() is None
        assert script.hook.stats()["steps"] == 23


@cases()
def training_the_bare_model_afterwards_is_stock(ranks):
    for make in scripts(ranks, "ddp"):
        script = make("auto")
        script.train(range(3))
        models = script.model, copy.deepcopy(script.model)
        for model in models:
            optimizer = adam(model)
            for step in range(3):
                model.zero_grad()
                model(0, step).backward()
                optimizer.step()
        assert_same(*(model.state_dict() for model in models))


@cases()
def optimizers_that_take_turns_on_the_same_parameters_stay_in_step(ranks):
    for make in scripts(ranks, "ddp"):
        ours, stock = make(LOSSLESS, sgd), make(None, sgd)
        for script in ours, stock:
            pair = script.optimizer, sgd(script.model, lr=0.02)
            for step in range(8):
                script.optimizer = pair[step % 2]
                script.train([step])
        torch.testing.assert_close(ours.weights(), stock.weights(), rtol=0, atol=1e-5)


@cases(("given",), ("later",), ("wrapper",), ("sharded",))
def auto_gives_every_rank_the_same_gradient_for_an_unknown_optimizer(how, ranks):
    first = {
        "given": lambda model: Anchored(model.parameters()),
        "later": adam,
        "wrapper": lambda model: Lookahead(adam(model)),
        "sharded": lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.AdamW, lr=0.01),
    }[how]
    for make in scripts(ranks, "ddp", *["fsdp"] * (how in ("given", "later"))):
        script = make("auto", first)
        start = script.score()
        script.train(range(3))
        if how == "later":
            script.optimizer = Anchored(script.model.parameters())
        for step in range(3, 30):
            script.train([step])
            script.assert_in_step()
        assert script.method() == "topk"
        assert script.score() < 0.8 * start
        if how == "sharded":
            with pytest.raises(ConfigError, match=r"ZeroRedundancyOptimizer.*Use auto or topk"):
                make("drift", first)


@cases()
def auto_leaves_a_line_search_its_exact_gradients(ranks):
    for make in scripts(ranks, "ddp"):
        search = lambda model: torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)  # noqa: E731
        ours, stock = make("auto", search), make(None, search)
        for script in ours, stock:
            script.optimizer.step(lambda s=script: (s.optimizer.zero_grad(), s.backward(0), 1.0)[2])
        torch.testing.assert_close(ours.weights(), stock.weights(), rtol=0, atol=1e-5)
        assert ours.hook.stats()["steps"] >= 1


@cases(("auto",), ("drift:lead=0",))
def weights_that_are_stepped_by_hand_come_back_in_step(spec, ranks):
    def run(script):
        for step in range(20):
            script.backward(step)
            with torch.no_grad():
                script.model.head.weight.sub_(script.model.head.weight.grad, alpha=0.01)
            script.step()

    for make in scripts(ranks):
        script = make(spec)
        with logged() as lines:
            if spec == "auto":
                run(script)
                script.assert_in_step()
                assert script.method() == "topk"
            else:
                with pytest.raises(ConfigError, match=r"by its own gradients.*Use auto or topk"):
                    run(script)
        assert sum("weights differed" in line for line in lines) == (ranks.rank == 0)


@cases()
def auto_serves_ranks_that_run_out_of_batches(ranks):
    for make in scripts(ranks, "ddp"):
        script = make("auto:warmup_steps=5")
        for _ in range(2):
            with script.front.join():
                script.train(range(4 + 3 * ranks.rank))
            script.assert_in_step()
        assert script.method() == "topk"


@cases(("auto",), ("topk",), ("liec",))
def a_copy_of_the_optimizer_is_stock(spec, ranks):
    for make in scripts(ranks, "ddp"):
        script = make(spec)
        script.train(range(2))
        script.backward(2)
        before = [p.detach().clone() for p in script.model.parameters()]
        assert b"slimgrad" not in pickle.dumps(script.optimizer)
        (twin := copy.deepcopy(script.optimizer)).step()
        twin.zero_grad()
        assert_same(dict(enumerate(script.model.parameters())), dict(enumerate(before)))
        script.step()
        script.assert_in_step()
        assert script.hook.stats()["steps"] == 3


@cases()
def moments_of_different_ranks_do_no_harm(ranks):
    """torch.distributed.checkpoint may take a first moment from one rank, a second from another."""
    for make in scripts(ranks, "ddp", "horovod"):
        script = make("drift")
        script.train(range(5))
        saved = copy.deepcopy(script.optimizer.state_dict())
        saved["state"][0]["exp_avg_sq"].zero_()
        script.optimizer.load_state_dict(saved)
        for step in range(5, 10):
            script.backward(step, weight=0)
            script.step()
        assert script.weights().abs().max() < 1
