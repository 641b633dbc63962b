"""Hosts that die, ranks that skip alone, and disks that fill up, under the runner."""

from itertools import cycle, product

import pytest
import torch

from tests.launch import FULL, run, starter
from tests.runners.faults import POINTS
from tests.runners.running import fork, saving

pytestmark = pytest.mark.slow

# Host 0 has the store. With four ranks, the hosts are nodes.
_WHO = list(product("24", "01"))
_PAIRS = product(POINTS, _WHO) if FULL else zip(POINTS, cycle(_WHO))
DEATHS = [f"host_dies/{ranks}/{point}/{host}" for point, (ranks, host) in _PAIRS]
STATE_DEATHS = [each[:-1] + str(1 - int(each[-1])) for each in DEATHS]
DEADLOCKS = [
    "skips_into_a_collective/2/before zero_grad",
    "skips_into_a_collective/2/before zero_grad/fsdp",
    "skips_into_a_collective/2/leaves one out",
    "skips_into_a_collective/2/functional",
    "clears_in_another_order/2",
    "deadlocks_and_cleans_up/2",
]
ENDINGS = ["skips_the_last_step/2/exits", "skips_the_last_step/2/destroys the group"]
UNUSUAL = ["meets_through_a_file/2", "first_pass_inside_step/2"]
RAISING = "raises_and_cleans_up/2"
FIX = "call optimizer.zero_grad() at once"


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    scenarios = *DEATHS, *DEADLOCKS, *ENDINGS, *UNUSUAL, RAISING
    return fork("faults.py", "auto", tmp_path_factory.mktemp("faults"), scenarios)


@pytest.fixture(scope="module")
def ending_with_state(tmp_path_factory):
    scenarios = *STATE_DEATHS, "disk_is_full/2"
    return fork("faults.py", "auto", tmp_path_factory.mktemp("faults"), scenarios, keeps_state=True)


@pytest.mark.parametrize("scenario", DEATHS)
def test_a_host_that_dies_ends_the_job(scenario, ending):
    ending(scenario).assert_prompt()


@pytest.mark.parametrize("scenario", STATE_DEATHS)
def test_so_it_does_while_state_is_kept(scenario, ending_with_state):
    ending_with_state(scenario).assert_prompt()


@pytest.mark.parametrize("scenario", DEADLOCKS)
def test_a_deadlock_is_an_error_that_names_the_fix(scenario, ending):
    found = ending(scenario)
    assert all(found.statuses), found.log
    assert FIX in found.log


@pytest.mark.parametrize("engine", ["horovod", "deepspeed"])
def test_so_it_is_under_the_other_engines(engine):
    status, log = run([*starter(engine, 2), "tests.runners.deadlock", engine], timeout=120)
    assert status
    assert FIX in log


def test_a_rank_that_raises_waits_for_nobody_as_it_destroys_the_group(ending):
    assert (found := ending(RAISING)).statuses == [1, 1], found.log
    assert "ValueError: a bad batch" in found.log
    assert FIX not in found.log


@pytest.mark.parametrize("scenario", ENDINGS)
def test_a_rank_may_skip_the_last_step_alone(scenario, ending):
    assert (found := ending(scenario)).statuses == [0, 0], found.log


@pytest.mark.parametrize("scenario", UNUSUAL)
def test_every_step_is_exchanged(scenario, ending):
    (found := ending(scenario)).assert_trained()
    assert saving(found.log) > 1


def test_a_full_disk_costs_a_warning_and_not_the_scripts_checkpoint(ending_with_state):
    (found := ending_with_state("disk_is_full/2")).assert_trained()
    assert "warning: rank 0 cannot keep its state" in found.log
    assert "0.weight" in torch.load(found.folder / "model.pt")
