"""FSDP2, DDP and Horovod over nodes."""

import pytest

from tests.launch import check, joined
from tests.nodes import fsdp, local, replicated, stacks

CASES, PLAN = joined(fsdp, replicated, stacks, local)
PLAN = [each for each in PLAN if each[0] != "deepspeed"]


@pytest.mark.quick(r"ddp-4.*(lossless|are_clipped|an_inf|one_rank_alone|a_nan_in)")
@pytest.mark.parametrize(("engine", "ranks", "name"), PLAN)
def test_on_real_ranks(engine, ranks, name):
    check(__name__, name, engine, ranks)
