"""What a run finds in the folder of --state. The fixture stands for users' folders: keep it."""

import copy
import logging
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad import ConfigError
from slimgrad.checkpoint import state_folder
from slimgrad.checkpoint.resuming import resume
from tests.engines import start
from tests.models import Stream, adam, assert_same, train

FIXTURE = Path(__file__).parents[1] / "fixtures/state2"
ENTRY = "model-0/run-1-step-3"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "state")


def restart(folder, ranks=2, spec="auto", loads=("model", "optimizer"), model_number=0):
    """Give each rank's entry after `resume`, or None if it loaded nothing."""

    def rank(transport):
        model, wrapped = start(spec, transport, adam, Stream([(30, 11), (7,)]))
        saved = torch.load(FIXTURE / "script.pt")
        for name in loads:
            {"model": model, "optimizer": wrapped.optimizer}[name].load_state_dict(saved[name])
        wrapped.optimizer.param_groups[0]["lr"] = 0.5
        own = state_folder.StateFolder(
            folder / f"model-{model_number}", transport.rank, ranks, keep=2
        )
        resume(wrapped.synchronizer, own)
        assert wrapped.optimizer.param_groups[0]["lr"] == 0.5
        entry = copy.deepcopy(wrapped.entry()) if wrapped.restored else None
        train(wrapped, model, transport.rank, [3])
        return entry

    return run_ranks(ranks, rank)


@pytest.mark.parametrize("model_number", [0, 1])
def test_the_fixture_opens_whole(model_number, folder):
    for rank, entry in enumerate(restart(folder, model_number=model_number)):
        saved = state_folder.read(folder / ENTRY / f"rank-{rank}-of-2.pt")
        assert_same(entry["state"], saved["state"] | {"format": 3, "summaries": {}})
        assert_same(entry["optimizer"]["state"], saved["optimizer"]["state"])


def test_other_ranks_share_the_state_out(folder):
    old = [
        state_folder.read(path)["state"]["state"]["residual"] for path in folder.glob("*/*/rank-*")
    ]
    for entry in restart(folder, ranks=3):
        mean = (old[0]["p0"] + old[1]["p0"]) / 2
        torch.testing.assert_close(entry["state"]["state"]["residual"]["p0"], mean)


def test_a_script_that_loads_no_optimizer_starts_one_afresh(folder):
    for entry in restart(folder, loads=["model"]):
        assert entry["state"]["stats"]["steps"] == 3
        assert not entry["optimizer"]["state"]


def test_state_of_other_weights_is_set_aside_and_found_again(folder, caplog):
    assert restart(folder, loads=[]) == [None, None]
    assert caplog.text.count("belongs to other weights") == 1
    assert not (folder / ENTRY).exists()
    assert all(restart(folder))


def test_a_missing_file_costs_only_its_rank_and_what_nobody_saved_is_dropped(folder, caplog):
    unsaved = shutil.copytree(folder / ENTRY, folder / "model-0/run-1-step-9")
    next(unsaved.glob("weights-*")).unlink()
    (folder / ENTRY / "rank-1-of-2.pt").unlink()
    with caplog.at_level(logging.WARNING):
        kept, lost = (entry["state"] for entry in restart(folder))
    assert_same(
        kept["state"], state_folder.read(folder / ENTRY / "rank-0-of-2.pt")["state"]["state"]
    )
    assert not any(own.any() for own in lost["state"].get("residual", {}).values())
    assert kept["stats"]["steps"] == lost["stats"]["steps"] == 3
    assert caplog.text.count("the files of ranks [1] are missing") == 1
    assert not unsaved.exists()


def test_a_damaged_file_or_another_method_is_an_error(folder):
    with pytest.raises(ConfigError, match="of method 'drift', but this run uses 'topk'"):
        restart(folder, spec="topk")
    (folder / ENTRY / "rank-1-of-2.pt").write_bytes(b"PK")
    with pytest.raises(ConfigError, match=r"rank-1-of-2\.pt: it is cut short"):
        restart(folder)
