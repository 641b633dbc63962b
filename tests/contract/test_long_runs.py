"""Memory, threads and descriptors stay flat, and replicas identical: over 4,000 steps, or 20,000
in a full run.
"""

import gc
from functools import partial

import psutil
import pytest
import torch

from tests import launch
from tests.models import Stream, flat, seeded, sgd

SPECS = ["topk", "drift", "drift:lead=0", "threshold", "liec", "momentum_delta:predictor=estk"]
SPECS += ["cser", "signsgd", "co3"]


def plain(spec, engine, target):
    model = Stream([(3000,)])
    wrapped = engine.wrap(spec, model, sgd(model, lr=0.002))

    def step():
        wrapped.optimizer.zero_grad()
        model.backward([model.p0.detach() - target()])
        wrapped.step()

    return step, lambda: flat(model.eval().parameters())


def zero(spec, engine, target):
    from tests.ds_plugins.running import build, weights

    model = Stream([(3000,)])
    model.forward = lambda: (model.p0 - target()).square().sum() / 2
    built = build(
        model,
        spec,
        0 if spec.startswith(("liec", "drift", "cser")) else 2,
        optimizer=partial(sgd, lr=0.002),
    )
    return lambda: (built.backward(built()), built.step()), lambda: weights(built.eval())


def stays_flat(spec, engine):
    generator = seeded(engine.rank)
    make = zero if type(engine).__name__ == "DeepSpeed" else plain
    step, weights = make(spec, engine, lambda: 3 + torch.randn(3000, generator=generator))
    marks = []
    for _ in range(10):
        launch.keep_alive()
        for _ in range(
            2010 if launch.FULL or not marks else 210
        ):  # torch's own buffers fill first.
            step()
        first, *others = engine.gather(weights())
        assert all(torch.equal(first, other) for other in others)
        gc.collect()
        own = psutil.Process()
        marks.append(
            (own.memory_info().rss, len(gc.get_objects()), own.num_threads(), own.num_fds())
        )
    assert (first - 3).abs().mean() < 0.3
    # From the second mark, since counting the objects itself takes 2 MB after the first.
    assert marks[-1][0] - marks[1][0] < 2e6, marks
    assert marks[-1][1] - marks[0][1] < 500, marks
    assert marks[-1][2:] == marks[0][2:], marks


CASES = {spec: partial(stays_flat, spec) for spec in SPECS}


PLAN = launch.plan(CASES, {("ddp", 2): "topk", ("horovod", 2): None, ("deepspeed", 2): None})


@pytest.mark.slow
@pytest.mark.own_ranks  # What other cases leave behind would blur the counts.
@pytest.mark.timeout(3300)
@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks, timeout=3000)
