"""Finding the hosts from what launchers set."""

import os
from unittest import mock

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad.comm import nodes


@pytest.mark.parametrize(
    ("variable", "local_ranks", "node_size"),
    [
        ("LOCAL_RANK", [0, 1, 2, 0, 1, 2], 3),
        ("OMPI_COMM_WORLD_LOCAL_RANK", [0, 1, 0, 1, 0, 1], 2),
        ("SLURM_LOCALID", [0, 1, 2, 3, 0, 1], 2),
        ("MPI_LOCALRANKID", [0, 0, 1, 1, 2, 2], 1),  # Dealt out in turn, so none are consecutive.
        ("LOCAL_RANK", [0, 1, 2, 3], 1),
        ("SLURM_LOCALID", [0, 0, 0, 0], 1),  # One task, which has spawned the ranks.
        ("UNKNOWN", [0, 1, 0, 1], 1),
    ],
)
def test_a_node_never_spans_two_hosts(variable, local_ranks, node_size):
    def host(rank):
        job = mock.Mock(get_rank=lambda: rank, get_world_size=lambda: len(local_ranks))
        told = {variable: str(local_ranks[rank])}
        with mock.patch.dict(os.environ, told, clear=True), mock.patch.object(nodes, "dist", job):
            return nodes.launched_host()

    hosts = list(map(host, range(len(local_ranks))))
    found = run_ranks(
        len(hosts), lambda t: nodes.Hosts.gather(t, hosts[t.rank], torch.device("cpu"))
    )
    assert {each.node_size for each in found} == {node_size}
