import re

import pytest

from tests.launch import ROOT, launcher, run

pytestmark = pytest.mark.slow


def test_the_example_trains_with_its_own_method():
    status, log = run(
        [*launcher("ddp", 2), ROOT / "examples/ddp/train.py", "--compression", "levels:bits=2"]
    )
    assert status == 0, log
    accuracy, fewer = re.search(r"accuracy ([\d.]+)%, with ([\d.]+)x", log).groups()
    assert float(accuracy) > 92
    assert float(fewer) > 15
