"""Starting ranks that will move into the namespaces."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.link import network


def launch_ranks(
    module: str, ranks: int, engine: str, out: Path, trial: str, *arguments: object
) -> Any:
    """Run ``module ENGINE FILE TRIAL ARGUMENTS`` on each rank, and return what the file holds."""
    folder, first = Path(sys.executable).parent, network.ADDRESSES[0]
    # For ranks on one host, horovodrun insists on the loopback interface.
    on_the_link = (
        f"--gloo --network-interface lo env HOROVOD_GLOO_IFACE={network.INTERFACE} "
        f"HOROVOD_GLOO_RENDEZVOUS_ADDR={first}"
    )
    launcher = {
        "Horovod": f"horovodrun -np {ranks} -H 127.0.0.1:{ranks} {on_the_link} python -m",
        "DeepSpeed": f"deepspeed --num_accelerators {ranks} --no_local_rank --module",
        "DDP": f"torchrun --nproc-per-node {ranks} --master-addr {first} --master-port 29500 -m",
    }[engine].split()
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": network.INTERFACE, "DS_ACCELERATOR": "cpu"}
    env["HF_HUB_OFFLINE"] = "1"  # A namespace reaches no hub, and each try would take minutes.
    env |= {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    words = [trial, engine, *(str(x) for x in arguments if not isinstance(x, list))]
    file = out / f"{'.'.join(words)}.json"
    command = [*launcher, module, engine, file, trial, *map(json.dumps, arguments)]
    with (log := file.with_suffix(".log")).open("w") as lines:
        if subprocess.call(command, env=os.environ | env, stdout=lines, stderr=lines, timeout=1800):
            sys.exit(f"the ranks failed; see {log}")
    return json.loads(file.read_text())
