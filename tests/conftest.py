import gc
import os
import re
from unittest import mock

import pytest
import torch
from hypothesis import settings

from slimgrad.methods.registry import METHODS
from tests import launch

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=80, database=None)
settings.load_profile("quick")
os.environ.update(DS_ACCELERATOR="cpu", CXX=str(launch.ROOT / "tests/startup/g++"))
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def forget_registered_methods():
    with mock.patch.dict(METHODS):
        yield


def _triple(item):
    """The row of its module's `PLAN` that a test runs, if any."""
    values = tuple(item.callspec.params.values()) if hasattr(item, "callspec") else None
    return values if values in getattr(item.module, "PLAN", ()) else None


def _launch(item):
    if not (triple := item and _triple(item)):
        return ""
    own = [item.module.__name__] if item.get_closest_marker("own_ranks") else []
    return "-".join([triple[0], str(triple[1]), *own])


def _label(triple):
    return "-".join(map(str, triple))


def pytest_generate_tests(metafunc):
    if quick := metafunc.definition.get_closest_marker("quick"):
        launch.matching(quick.args[0], [*map(_label, metafunc.module.PLAN)])


@pytest.hookimpl(tryfirst=True)  # `-m` and xdist read these marks.
def pytest_collection_modifyitems(items):
    only = os.environ.get("SLIMGRAD_CASES", "")
    items[:] = [item for item in items if not _triple(item) or re.search(only, _triple(item)[2])]
    items.sort(key=lambda item: (_launch(item), not item.get_closest_marker("first")))
    for item in items:
        # The other tests go by file, since they share fixtures and compiled kernels.
        item.add_marker(pytest.mark.xdist_group(_launch(item) or item.module.__name__))
        quick = item.get_closest_marker("quick")
        if quick and not re.search(quick.args[0], _label(_triple(item))):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Or each collection would go through all that the tests have imported.


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    if _launch(item) != _launch(nextitem):
        launch.finish()
