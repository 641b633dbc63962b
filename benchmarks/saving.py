"""What saving and loading take under DDP with `auto` and AdamW: rank 0's memory, and the disk.

It ends with an error if that memory grows from 4 ranks to 8, or if the disk holds more than each
node's optimizer state and the servers' shards.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from benchmarks import records
from benchmarks.harness import markdown
from benchmarks.memory import MB, resident
from slimgrad.checkpoint.saver import Saver
from slimgrad.checkpoint.state_folder import StateFolder

LAYOUTS = {"4 ranks on one host": (4, 1), "8 ranks on one host": (8, 1)}  # Ranks, and node_size.
LAYOUTS |= {"2 nodes of 2": (4, 2), "4 nodes of 2": (8, 2), "2 nodes of 4": (8, 4)}
_WIDTH, _LAYERS = 768, 8
_MODEL = 4 * _LAYERS * _WIDTH * (_WIDTH + 1)  # Bytes.
_NOISE, _OVERHEAD = _MODEL / 4, 1.01


def extra_memory(action: Callable[[], None]) -> int:
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    action()
    return resident("VmHWM") - before


def run(rank: int, ranks: int, node_size: int, folder: Path) -> dict[str, int]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
    ddp, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    hook = slimgrad.register_ddp_hook(ddp, optimizer, f"auto:ramp=0,node_size={node_size}")
    ddp(torch.randn(2, _WIDTH)).square().mean().backward()
    optimizer.step()
    path = folder / "slimgrad.pt"
    found = {call: extra_memory(lambda c=call: getattr(hook, c)(path)) for call in ("save", "load")}
    StateFolder(folder, rank, ranks, keep=1).write("state", Saver(hook._synchronizer).entry())
    dist.barrier()
    apart = sum(file.stat().st_size for file in folder.glob("state/*"))
    return found | {"file": path.stat().st_size, "folder": apart}


def measure(ranks: int, node_size: int) -> dict[str, int]:
    torch.optim.AdamW([torch.zeros(1)])  # Its imports are slow, so the ranks inherit them.
    pool = multiprocessing.get_context("fork").Pool(ranks)
    with tempfile.TemporaryDirectory() as folder, pool:
        arguments = [(rank, ranks, node_size, Path(folder)) for rank in range(ranks)]
        return pool.starmap(run, arguments, chunksize=1)[0]


def needed(ranks: int, node_size: int) -> int:
    """Each node's two moments. With more than two nodes, the servers hold one model in all."""
    nodes = ranks // node_size
    return _MODEL * (2 * nodes + (nodes > 2))


def misses(found: dict[str, dict[str, int]]) -> list[str]:
    missed = []
    for name, (ranks, node_size) in LAYOUTS.items():
        own, fewer = found[name], found["4 ranks on one host" if node_size == 1 else "2 nodes of 2"]
        missed += [f"{name}: {k} grows" for k in ("save", "load") if own[k] > fewer[k] + _NOISE]
        most = _OVERHEAD * needed(ranks, node_size)
        missed += [f"{name}: the {k} is too large" for k in ("file", "folder") if own[k] > most]
    return missed


def draw(found: dict[str, dict[str, int]]) -> dict[str, str]:
    rows = []
    for name, own in found.items():
        sizes = *(own[key] for key in ("save", "load", "file", "folder")), needed(*LAYOUTS[name])
        rows.append([name, *(f"{size / MB:.0f}" for size in sizes)])
    memory = [f"rank 0's extra memory in `{call}`, MB" for call in ("save", "load")]
    return {"sizes": markdown(["ranks", *memory, "the file, MB", "`--state`, MB", "target"], rows)}


def main() -> None:
    args = records.parser("benchmarks.saving", __doc__).parse_args()
    # Freed tensors then leave the process at once.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", GLOO_SOCKET_IFNAME="lo")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        found = {name: fresh.submit(measure, *each).result() for name, each in LAYOUTS.items()}
    print(*draw(records.save(args.records, "saving", found)).values())
    sys.exit("\n".join(misses(found)) or None)


if __name__ == "__main__":
    main()
