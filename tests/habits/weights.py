"""Cases about a script's weights: going back to earlier ones, freezing some, and clipping."""

import copy
from functools import partial
from itertools import product

import torch

from tests import launch
from tests.habits.scripts import scripts
from tests.habits.steps import serving
from tests.models import adam, assert_same, flat, sgd

CASES = {}
cases = partial(launch.register, CASES)

DELTA = "momentum_delta:density=0.1"
EVERY = (
    *("auto", "drift:lead=0,blocks=true", "drift:lead=0", "drift", "local_steps", "cser"),
    *("topk:two_way=true", "threshold", "liec:period=50", DELTA, "signsgd", "co3"),
)


def started(spec, ranks, optimizer=None, **options):
    if spec.startswith(("signsgd", "co3")):  # They do not run over nodes.
        makers = scripts(ranks, "ddp", "horovod", "zero0")
    else:
        makers = serving(ranks, spec)
    optimizer = optimizer or (partial(sgd, lr=0.01) if spec == DELTA else adam)
    return (make(spec, optimizer, **options) for make in makers)


def set_rate(script, rate, group=0):
    script.optimizer.param_groups[group]["lr"] = rate


def local(p):
    return getattr(p, "to_local", p.detach)().detach()


@cases(*product(EVERY, ["loading", "copying"]))
def nothing_from_before_a_rollback_is_applied(spec, how, ranks):
    """With no gradient and no momentum, only what was left unsent could move the weights."""
    for script in started(spec, ranks):
        group = script.optimizer.param_groups[0]
        group["weight_decay"], parameters = 0.0, list(script.model.parameters())
        script.train(range(2))
        saved = copy.deepcopy(script.model.state_dict())
        before = script.weights()
        script.train(range(2, 11))
        if how == "loading":
            script.model.load_state_dict(saved)
        else:
            for name, p in script.model.named_parameters():
                local(p).copy_(local(saved[name]))
        for p in parameters:
            for key in {"exp_avg", "momentum_buffer"} & script.optimizer.state[p].keys():
                script.optimizer.state[p][key].zero_()
        for step in range(11, 21):  # signsgd's zero votes cancel in pairs.
            script.backward(step, weight=0)
            script.step()
        script.assert_in_step()
        torch.testing.assert_close(
            script.weights(), before, rtol=0, atol=0.01 * (spec == "signsgd")
        )


@cases(("auto",), ("drift:lead=0",), ("drift",), ("topk",))
def a_range_test_of_the_rate_leaves_no_trace(spec, ranks):
    """The weights come from another process, so only the optimizer's load tells of them."""
    for script in started(spec, ranks):
        saved = copy.deepcopy([script.model.state_dict(), script.optimizer.state_dict()])
        saved[0]["head.bias"] += 0.1
        start = script.score()
        for step in range(12):
            set_rate(script, 0.01 * 2**step)
            script.train([step])
        assert script.score() > 100 * start
        script.model.load_state_dict(saved[0])
        script.optimizer.load_state_dict(saved[1])
        script.train(range(12, 30))
        assert script.score() < 1.05 * start


@cases(*product(EVERY, ["no gradient", "no rate", "requires_grad"]))
def a_layer_that_is_frozen_in_mid_run_stays_where_it_is(spec, how, ranks):
    def by_layer(model):
        kind = torch.optim.SGD if spec == DELTA else torch.optim.AdamW
        groups = [
            {"params": model.body.parameters()},
            {"params": model.head.parameters(), "lr": 0.02},
        ]
        return kind(groups, 0.01, **{"momentum": 0.9} if kind is torch.optim.SGD else {})

    for script in started(spec, ranks, optimizer=by_layer, unused=True):
        script.train(range(7))
        body, head = list(script.model.body.parameters()), script.model.head.weight
        if spec.startswith("liec"):  # Its next mean would still bring the replicas together.
            script.weights()
        before, other = flat(map(local, body)), local(head).clone()

        def freeze(body=body):
            for p in body if how == "no gradient" else ():
                p.grad = None

        set_rate(script, 0.01 * (how != "no rate"))
        script.model.body.requires_grad_(how != "requires_grad")
        script.train(range(7, 18), freeze)
        assert_same(flat(map(local, body)), before)
        assert (local(head) != other).any()
        set_rate(script, 0.01)
        script.model.body.requires_grad_(True)
        script.train(range(18, 27))
        assert (flat(map(local, body)) != before).any()
        script.assert_in_step()


@cases()
def with_no_momentum_auto_keeps_no_memory(ranks):
    """As GANs set their Adam."""
    for make in scripts(ranks, "ddp"):
        script = make("auto", partial(adam, betas=(0.0, 0.99), weight_decay=0))
        script.train(range(3))
        before = script.weights()
        script.backward(3, weight=0)
        script.step()
        assert_same(script.weights(), before)


@cases(("momentum_delta",), ("momentum_delta:predictor=estk",), ("momentum_delta:codec=sign",))
def clipping_by_value_takes_out_an_outlier_and_lets_the_rest_train(spec, ranks):
    for make in scripts(ranks, "ddp", "horovod", "zero0"):
        scores = []
        for each in spec, None:
            script = make(each, partial(sgd, lr=0.02))
            start = script.score()
            for step in range(130):
                script.backward(step, weight=1e5 if step == 80 else 1)
                torch.nn.utils.clip_grad_value_(script.model.parameters(), 0.1)
                script.step()
            scores.append(script.score())
        assert scores[0] < scores[1] + 0.1 * start
