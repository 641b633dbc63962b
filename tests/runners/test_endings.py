"""A job under --state gets SIGTERM, as from torchrun whenever a host comes or goes."""

from signal import SIGHUP, SIGTERM

import pytest
import torch

from tests.models import assert_same
from tests.runners.endings import POINTS, QUIET, STEPS
from tests.runners.running import fork

pytestmark = pytest.mark.slow

SPECS = "auto:node_size=1", "local_steps:node_size=1,ramp=0,period=3", "topk", "liec"
TERMINATED = [f"terminated/{2 + 2 * (point == 'idle')}/{point}" for point in POINTS]
SPARED = "has_its_own_handler/2", "had_one_before/2", "ends_a_child/2"
OTHERS = ["terminated_while_behind/2", "runs_a_pass_without_backward/2", "hands_the_signal_on/2"]
OTHERS += ["saves_every_step/2"]


@pytest.fixture(scope="module", params=SPECS)
def ending(request, tmp_path_factory):
    scenarios = "all_save/2", "all_save/4", *TERMINATED, *SPARED, *OTHERS
    folder = tmp_path_factory.mktemp("endings")
    return fork("endings.py", request.param, folder, scenarios, keeps_state=True)


def states(found, step=STEPS):
    paths = (found.folder / f"state/model-0/run-1-step-{step}").glob("rank-*.pt")
    saved = {path.name: torch.load(path) for path in paths}
    for each in saved.values():
        del each["state"]["stats"]
    return saved


@pytest.mark.parametrize("scenario", TERMINATED)
def test_every_rank_leaves_its_state_for_the_last_save(scenario, ending):
    found = ending(scenario)
    ranks = len(found.statuses)
    # Under liec, rank 1 waits for rank 0 before it gets to these points, and so ends in an error.
    waits = "slimgrad: liec" in found.log and scenario.endswith("ward")
    assert found.statuses == ([-SIGTERM, 1] if waits else [-SIGTERM] * ranks), found.log
    expected = states(ending(f"all_save/{ranks}"))
    assert len(expected) == ranks
    assert states(found).keys() == expected.keys(), found.log
    assert_same(states(found), expected)


def test_a_save_is_not_made_before_the_slowest_rank_has_a_state_for_it(ending):
    assert len(states(found := ending("terminated_while_behind/2"), QUIET)) == 2, found.log


def test_a_save_counts_though_the_shared_weights_have_not_moved_since_the_last(ending):
    marks = ending("saves_every_step/2").folder.glob("state/*/*/weights-*")
    assert f"run-1-step-{QUIET}" in {mark.parent.name for mark in marks}


def test_a_signal_is_not_put_off_until_a_step_that_may_never_come(ending):
    assert (found := ending("runs_a_pass_without_backward/2")).statuses == [-SIGHUP] * 2, found.log


def test_a_handler_that_hands_the_signal_on_ends_the_rank_with_its_state(ending):
    assert (found := ending("hands_the_signal_on/2")).statuses == [-SIGTERM] * 2, found.log
    assert len(states(found)) == 2


@pytest.mark.parametrize("scenario", SPARED)
def test_a_signal_that_would_not_end_the_rank_still_does_not(scenario, ending):
    assert (found := ending(scenario)).statuses == [0, 0], found.log
