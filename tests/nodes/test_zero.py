"""DeepSpeed over nodes: training, checkpoints, frozen weights, and models that are split."""

import pytest

from tests.launch import check, joined
from tests.nodes import local, zero, zero_checkpoints, zero_frozen, zero_splits

pytestmark = pytest.mark.slow

CASES, PLAN = joined(zero, zero_checkpoints, zero_frozen, zero_splits, local)
PLAN = [each for each in PLAN if each[0] == "deepspeed"]


@pytest.mark.parametrize(("engine", "ranks", "name"), PLAN)
def test_on_real_ranks(engine, ranks, name):
    check(__name__, name, engine, ranks)
