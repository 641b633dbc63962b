"""The cases of `resuming` and `calls`, in one launch for each engine and number of ranks."""

import pytest

from tests.compatibility import calls, resuming
from tests.launch import check

pytestmark = pytest.mark.slow

CASES, PLAN = {}, []
for engine in ("ddp", "horovod", "deepspeed"):
    for ranks, name, function in (*resuming.cases(engine), *calls.cases(engine)):
        CASES[f"{engine}-{name}"] = function
        PLAN.append((engine, ranks, f"{engine}-{name}"))


@pytest.mark.parametrize(
    ("engine", "ranks", "case"), PLAN, ids=[f"{case}-on{ranks}" for _, ranks, case in PLAN]
)
def test_on_real_ranks(engine, ranks, case):
    check(__name__, case, engine, ranks)
