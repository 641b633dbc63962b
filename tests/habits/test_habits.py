"""What scripts do, under every engine where they can do it."""

import pytest

from tests import launch
from tests.habits import norms, optimizers, steps, weights
from tests.habits.scripts import engines_of

MODULES = {name: each for each in (norms, optimizers, steps, weights) for name in each.CASES}
ENGINES = {name: engines_of(module.CASES[name]) for name, module in MODULES.items()}


def under(engine, on_two, on_three=None):
    serving = [name for name in ENGINES if engine in ENGINES[name]]
    return launch.plan(serving, {(engine, 2): on_two, (engine, 3): on_three})


PLAN = under(
    "ddp",
    launch.ALL,
    "skips|one_norm|round_trips|late_rank.*(auto|sent)|not_given|replaced|(rollback|frozen).*auto",
)
PLAN += under("horovod", r"auto|\[\]|pass_before|liec|topk.*requires")
PLAN += under("deepspeed", r"auto|\[\d?\]|own_clipping|topk.*requires")


@pytest.mark.quick(r"ddp-2|one_norm|skips_takes.*auto")
@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(MODULES[case].__name__, case, engine, ranks)
