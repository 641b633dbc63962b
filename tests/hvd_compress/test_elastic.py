import sys

import pytest
import torch

from tests.launch import BIN, ROOT, run

pytestmark = pytest.mark.slow


def test_training_goes_on_and_only_the_dead_ranks_share_is_lost(tmp_path):
    # Three names of this machine, since Horovod gives up on a host whose rank has died.
    (tmp_path / "hosts").write_text("localhost:2\n127.0.0.1:1\n")
    (discover := tmp_path / "discover").write_text(f"#!/bin/sh\ncat {tmp_path}/hosts\n")
    discover.chmod(0o755)
    options = ["-np", "3", "--min-np", "2", "--max-np", "3", "--host-discovery-script", discover]
    job = [sys.executable, "-m", "tests.hvd_compress.elastic_job"]
    command = [BIN / "horovodrun", *options, "--gloo", "--network-interface", "lo", *job]
    status, log = run(command, timeout=200, cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert status == 0, log[-6000:]

    sizes, owed, everyone = torch.load(tmp_path / "result.pt")
    assert sizes[:5] == (3, 3, 3, 3, 2)  # Steps 4 and 5 were rolled back, and done again.
    lost, held = torch.load(tmp_path / "lost.pt"), sum(own for _, own, _ in everyone)
    assert (lost.abs().amax(1) > 0.1).all()
    assert len(everyone) == 3
    for applied, _, steps in everyone:
        assert steps == [len(sizes)] * 4
        assert torch.equal(applied, everyone[0][0])
        torch.testing.assert_close(applied + held + lost, owed.expand(4, -1), rtol=1e-5, atol=2e-4)
