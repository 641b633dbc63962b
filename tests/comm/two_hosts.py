"""Two ranks in network namespaces, whose hosts' names resolve to loopback, and two links.

It prints the bytes that a side group sends over the first link, under each setting.
"""

import json
import os
import subprocess
import sys
import time
from datetime import timedelta

from benchmarks.link import network

SETTINGS = {
    "nothing": {},
    "prefix": {"NCCL_SOCKET_IFNAME": "absent,fast"},
    "exact": {"NCCL_SOCKET_IFNAME": "=fast,link0"},
    "excluding": {"NCCL_SOCKET_IFNAME": "^lo,link"},
    "gloo": {"NCCL_SOCKET_IFNAME": "fast", "GLOO_SOCKET_IFNAME": "link0"},
}


def rank(index):
    from unittest import mock

    import torch
    import torch.distributed as dist

    from slimgrad.comm.background import beside

    for command in f"address add 10.0.1.{index + 1}/24 dev fast1", "link set fast1 up":
        subprocess.run(["ip", *command.split()], check=True)
    while b"state UP" not in subprocess.check_output(["ip", "link", "show", "fast1"]):
        time.sleep(0.05)  # Once both ends are up, the kernel takes up to a second to note it.
    # The store's host knows its own name as loopback. This group stands in for NCCL's.
    host, timeout = ["127.0.1.1", network.ADDRESSES[0]][index], timedelta(seconds=100)
    store = dist.TCPStore(host, 29500, 2, index == 0, timeout)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=network.INTERFACE):
        dist.init_process_group("gloo", store=store, rank=index, world_size=2, timeout=timeout)
    sent = {}
    for name, variables in SETTINGS.items():
        with mock.patch.dict(os.environ, variables), beside(dist.group.WORLD, "cpu") as transport:
            before = network.bytes_sent()
            assert (transport.all_reduce("sum", torch.ones(250_000))() == 2).all()
            dist.barrier()
            sent[name] = network.bytes_sent() - before
    if index == 0:
        print(json.dumps(sent))
    dist.destroy_process_group()


def main():
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    with network.namespaces():
        other = os.environ[network._OTHERS]
        for name in "fast0", "fast1":  # The first stays down.
            network._run(f"ip link add {name} type veth peer name {name} netns {other}")
        named = "unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"
        command = *named, sys.executable, "-m", __spec__.name
        second = subprocess.Popen([*network._entering(other), *command, "1"])
        subprocess.run([*command, "0"], check=True)
        assert second.wait() == 0


if __name__ == "__main__":
    rank(int(sys.argv[1])) if sys.argv[1:] else main()
