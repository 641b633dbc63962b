"""What scripts do, under every engine where they can do it."""

import re

import pytest

from tests import launch
from tests.habits import optimizers, steps, weights

CASES = optimizers.CASES | steps.CASES | weights.CASES

# Each case passes over the kinds that it does not apply to. These patterns name those that run.
_NO_DDP = "engine_clips"
_HOROVOD = "by_hand|moments|skip(?!s_may)|habit|late|outlier_is|clipping_in|handful|mask|rank_0"
_HOROVOD += "|rollback|frozen"
_DEEPSPEED = "not_given|by_hand|skip|late|outlier|clipping_in|mask|rollback|frozen"


def applying(pattern, launches, wanted=True):
    chosen = [case for case in CASES if bool(re.search(pattern, case)) == wanted]
    return launch.plan(chosen, launches)


PLAN = applying(
    _NO_DDP,
    {("ddp", 2): launch.ALL, ("ddp", 3): "skips|not_given|replaced|(rollback|frozen).*auto"},
    False,
)
PLAN += applying(_HOROVOD, {("horovod", 2): r"auto|\[\]|liec|topk.*requires", ("horovod", 3): None})
PLAN += applying(
    _DEEPSPEED, {("deepspeed", 2): r"auto|\[\d?\]|topk.*requires", ("deepspeed", 3): None}
)


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
