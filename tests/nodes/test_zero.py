"""DeepSpeed over nodes: training, and checkpoints."""

import pytest

from tests.launch import check, joined
from tests.nodes import zero, zero_checkpoints

pytestmark = pytest.mark.slow

CASES, PLAN = joined(zero, zero_checkpoints)


@pytest.mark.parametrize(("engine", "ranks", "name"), PLAN)
def test_on_real_ranks(engine, ranks, name):
    check(__name__, name, engine, ranks)
