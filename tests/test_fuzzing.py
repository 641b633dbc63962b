import random
import sys

import pytest

from tests import fuzzing
from tests.launch import run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_any_bytes_are_read_or_refused(target):
    generator = random.Random(0)
    for _ in range(1000):
        fuzzing.TARGETS[target](generator.randbytes(generator.randrange(16)))


def test_the_property_tests_pass_with_bounds_checks(tmp_path):
    files = ["tests/kernels/test_kernels.py", "tests/codecs", "tests/test_fuzzing.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not bounds and not threads", *files]
    status, log = run(command, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path))
    assert status == 0, log[-6000:]
