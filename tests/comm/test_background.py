"""Side groups over Gloo reach the other host."""

import json
import re
import sys

import pytest

from tests.launch import run


@pytest.mark.slow
def test_a_side_group_takes_the_link_that_is_named_or_else_the_stores():
    status, log = run([sys.executable, "-m", "tests.comm.two_hosts"], 200)
    assert status == 0, log
    sent = json.loads(re.search(r'\{"nothing.*\}', log)[0])
    on_first_link = {name for name, size in sent.items() if size > 500_000}
    assert on_first_link == {"nothing", "exact", "gloo"}, sent
