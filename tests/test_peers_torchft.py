"""The benchmarks' DiLoCo equals torchft's, which runs with its own lighthouse and Gloo groups."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.in_process import run_ranks
from benchmarks.peers.diloco import DiLoCo
from tests import launch
from tests.models import adam, flat, seeded

pytestmark = pytest.mark.slow

RANKS, PERIOD, STEPS, HERE = 2, 6, 20, "127.0.0.1"


def fit(model, optimizer, step, rank):
    for done in range(STEPS):
        optimizer.zero_grad()
        (
            model(torch.randn(5, 8, generator=seeded(rank, done))).tanh() - 1
        ).square().sum().backward()
        step()
    return flat(model.parameters())


def ours(start, form, transport):
    model = copy.deepcopy(start)
    peer = DiLoCo(transport, optimizer := adam(model), PERIOD, bits=32, **form)
    return fit(model, optimizer, peer.step, transport.rank)


def theirs(start, form, lighthouse, rank):
    from torchft import Manager, ProcessGroupGloo, local_sgd
    from torchft.checkpointing.pg_transport import PGTransport

    model, patience = copy.deepcopy(start), timedelta(seconds=30)
    store, group = (
        dist.TCPStore(HERE, 0, is_master=True, wait_for_workers=False),
        ProcessGroupGloo(),
    )
    manager = Manager(
        group,
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=RANKS,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=HERE,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(rank),
        hostname=HERE,
        checkpoint_transport=PGTransport(group, patience, torch.device("cpu")),
        init_sync=False,
    )
    fragments, optimizer = list(model) if form["fragments"] > 1 else [model], adam(model)
    outer = [torch.optim.SGD(f.parameters(), 0.7, 0.9, nesterov=True) for f in fragments]
    timing = {"fragment_sync_delay": form["delay"], "fragment_update_alpha": form["mix"]}
    with local_sgd.DiLoCo(manager, fragments, optimizer, outer, PERIOD, pin_memory=False, **timing):
        weights = fit(model, optimizer, optimizer.step, rank)
    manager.shutdown(wait=False)
    return weights


def compare():
    from torchft.coordination import LighthouseServer

    start = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    for form in {"fragments": 1, "delay": 0, "mix": 0.0}, {"fragments": 2, "delay": 2, "mix": 0.3}:
        lighthouse = LighthouseServer(bind=f"{HERE}:0", min_replicas=RANKS)
        address = f"http://{HERE}:{lighthouse.address().rpartition(':')[2]}"
        with ThreadPoolExecutor(RANKS) as pool:
            expected = list(pool.map(partial(theirs, start, form, address), range(RANKS)))
        lighthouse.shutdown()
        torch.testing.assert_close(run_ranks(RANKS, partial(ours, start, form)), expected)
        print("equal:", form, flush=True)


def test_plain_and_streaming_diloco_equal_torchft():
    status, log = launch.run([sys.executable, "-m", __name__], timeout=120)
    assert (status, log.count("equal:")) == (0, 2), log[-6000:]


if __name__ == "__main__":
    compare()
