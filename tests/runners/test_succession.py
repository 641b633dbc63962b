"""Restarts under --state after hosts have come, gone or changed places."""

import copy
import json
import os
import sys
from unittest import mock

import pytest
import torch

from slimgrad.checkpoint import state_folder
from slimgrad.checkpoint.resuming import fingerprint, resume
from slimgrad.checkpoint.succession import Files, successors
from tests import launch
from tests.comm.strict import run_strictly
from tests.engines import start
from tests.models import Stream, adam, assert_same, flat, train

SPECS = "auto:ramp=0", "local_steps:ramp=0,period=3"
ENTRY = "run-1-step-6"


def on_host(name):
    return mock.patch.object(state_folder.socket, "gethostname", return_value=name)


def folder_of(root, host, transport, shared):
    path = root / ("all" if shared else host) / "model-0"
    return state_folder.StateFolder(path, transport.rank, transport.size, keep=2)


def unsent(wrapped):
    entry = copy.deepcopy(wrapped.entry())
    return {"residual": entry["state"]["state"], "optimizer": entry["optimizer"]["state"]}


def before_and_after(root, spec, node_size, hosts, later_hosts, shared, before_saving=None):
    """Return what each rank had not sent, by host, and check that the later ones train as one."""
    spec = f"{spec},node_size={node_size}"

    def save(transport):
        host = hosts[transport.rank // node_size]
        model, wrapped = start(spec, transport, adam, Stream())
        train(wrapped, model, transport.rank, range(6))
        if before_saving:
            before_saving(host, wrapped)
        folder, entry = folder_of(root, host, transport, shared), wrapped.entry()
        with on_host(host):
            folder.write(ENTRY, entry)
        folder.mark(ENTRY, fingerprint(wrapped.synchronizer))
        if transport.rank == 0:
            torch.save([model.state_dict(), wrapped.optimizer.state_dict()], root / "script.pt")
        return (host, transport.rank % node_size), unsent(wrapped)

    def restart(transport):
        host = later_hosts[transport.rank // node_size]
        model, wrapped = start(spec, transport, adam, Stream())
        for owner, saved in zip(
            (model, wrapped.optimizer), torch.load(root / "script.pt"), strict=True
        ):
            owner.load_state_dict(saved)
        folder = folder_of(root, host, transport, shared)
        files = folder.files

        def files_here(entry):
            with on_host(host):
                return files(entry)

        folder.files = files_here  # The ranks are threads, so a patch must not last over a wait.
        resume(wrapped.synchronizer, folder)
        found = unsent(wrapped)
        train(wrapped, model, transport.rank, range(6, 14))
        assert wrapped.stats()["steps"] == 14
        return (host, transport.rank % node_size), found, flat(model.eval().parameters())

    before = dict(run_strictly(len(hosts) * node_size, save))
    places, after, weights = zip(*run_strictly(len(later_hosts) * node_size, restart), strict=True)
    for other in weights:
        assert_same(other, weights[0])
    return before, dict(zip(places, after, strict=True))


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("node_size", [1, 2])
@pytest.mark.parametrize(
    ("hosts", "later"), [("abc", "ac"), ("abc", "cb"), ("ab", "cab"), ("abc", "dca"), ("ab", "ba")]
)
def test_each_host_goes_on_with_all_that_it_had_not_sent(
    spec, node_size, hosts, later, tmp_path, caplog
):
    before, after = before_and_after(tmp_path, spec, node_size, hosts, later, shared=False)
    for place in before.keys() & after.keys():
        assert_same(after[place], before[place])
    assert ("are missing" in caplog.text) == (not set(hosts) <= set(later))
    assert "differed" not in caplog.text


@pytest.mark.parametrize("spec", SPECS)
def test_on_a_shared_disk_each_host_finds_its_own_optimizer(spec, tmp_path):
    before, after = before_and_after(tmp_path, spec, 1, "abc", "ca", shared=True)
    for place in after:
        assert_same(after[place]["optimizer"], before[place]["optimizer"])


@pytest.mark.parametrize("node_size", [1, 2])
def test_a_message_that_a_dying_host_has_cut_off_is_dropped_on_all(node_size, tmp_path):
    """The first host has received all. The same hosts come back, and nothing unsent is lost."""

    def never_arrives():
        raise RuntimeError("Connection reset by peer")

    def cut_off(host, wrapped):
        flights = wrapped.synchronizer.method.under_way()
        assert flights
        for _, flight in flights if host != "a" else ():
            flight.arrivals["notes"] = never_arrives

    before, after = before_and_after(tmp_path, SPECS[1], node_size, "abc", "abc", False, cut_off)
    assert_same(after, before)


def test_an_entry_that_another_rank_discards_just_then_has_no_marks(tmp_path):
    folder, scan = state_folder.StateFolder(tmp_path, 0, 2, keep=2), os.scandir
    mark = folder.mark(ENTRY, "abc")
    assert folder.marks(mark.parent) == ["abc"]

    def discard_first(path):
        mark.unlink()
        mark.parent.rmdir()
        return scan(path)

    with mock.patch.object(os, "scandir", discard_first):
        assert folder.marks(mark.parent) == []


def test_no_file_goes_to_two_ranks():
    everything = Files(4, [0, 1, 2, 3])
    by_rank = [everything] * 4 + [everything._replace(written=[0, 1])] * 2
    assert successors(by_rank, 2) == [None, None, 2, 3, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "spec"),
    [("DDP", "auto"), ("FSDP2", "local_steps")]
    + [("DDP", "local_steps"), ("FSDP2", "auto")] * launch.FULL,
)
def test_trainer_goes_on_when_a_host_is_killed_and_another_joins(engine, spec, tmp_path):
    """Each host is a network namespace, under torchrun's own rendezvous.

    That takes a second or two to notice a new host, so the job must have many steps left.
    """
    options = [f"--engine={engine}", f"--spec={spec}", "--seeds=0", "--steps=400"]
    command = [sys.executable, "-m", "benchmarks.elastic", *options, "--out", tmp_path]
    status, output = launch.run(command, timeout=600)
    logs = {path.stem: path.read_text() for path in tmp_path.glob("*/host*.log")}
    assert status == 0, output + logs["host0"][-4000:]
    log, ranks = logs["host0"], {"DDP": 1, "FSDP2": 2}[engine]
    said = [line for line in log.splitlines() if line.startswith("slimgrad:")]
    assert log.count("resumed with the state") == 2, said
    assert log.count("are missing") == 1, said
    assert f"the files of ranks {[*range(ranks, 2 * ranks)]} are missing" in log
    assert f"ranks {[*range(2 * ranks, 3 * ranks)]} are new" in log
    assert "differed" not in log
    assert json.loads(output.split("|")[-2]) < 2.3  # It starts at 5.5.
