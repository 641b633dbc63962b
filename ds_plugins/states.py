"""The ranks' own files in a checkpoint, and sharing them out among other ranks."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ds_plugins.reduction import Reduction
from ds_plugins.seams.backend import Backend
from slimgrad.checkpoint import files
from slimgrad.checkpoint.disks import Disks
from slimgrad.checkpoint.format import Checkpoint
from slimgrad.checkpoint.resizing import hand_out
from slimgrad.checkpoint.saver import Saver
from slimgrad.errors import ConfigError
from slimgrad.logs import log

FORMAT = 2
PATTERN = "slimgrad_rank_*.pt"
_NAME = re.compile(r"slimgrad_rank_(\d+)\.pt")


class Saved(NamedTuple):
    by_experts: dict[str, Checkpoint]
    optimizer: dict[str, Any] | None  # If it differs by rank or by node.


class States:
    """Every rank makes each call, and all raise if one does."""

    def __init__(self, backend: Backend, reduction: Reduction, disks: Disks) -> None:
        self._backend, self._reduction, self._disks = backend, reduction, disks
        self._synchronizers, self._rank = reduction.synchronizers, dist.get_rank()

    def write(self, folder: Path) -> None:
        def write_own() -> None:
            by_experts = {
                experts: Saver(each).state_dict() for experts, each in self._synchronizers.items()
            }
            content = {"format": FORMAT, "teams": by_experts, "optimizer": self._own_optimizer()}
            files.write(folder / _name(self._rank), content)

        self._disks.everywhere(write_own)

    def read(self, folder: Path) -> Saved | None:
        disks, rank, world = self._disks, self._rank, dist.get_world_size()
        names = disks.fetch(folder, lambda other, name: name == _name(other))
        present = sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)
        if not present:
            return None
        # With pipelines or experts, there is no telling which files belong together.
        if self._synchronizers.keys() != {""} or self._synchronizers[""].meter.size != world:
            return disks.everywhere(lambda: self._read(folder, rank, any_rank=False))
        synchronizer = self._synchronizers[""]
        if any(disks.gather(disks.everywhere(lambda: self._needs_nodes(folder, present)))):
            return None
        own = disks.everywhere(lambda: self._read(folder, rank) if rank in present else None)
        fits = own and own.by_experts[""].place == Saver(synchronizer).place_for(own.by_experts[""])
        if all(disks.gather(bool(fits))):
            return own
        del own
        disks.fetch(folder, lambda _, name: bool(_NAME.fullmatch(name)))
        return disks.everywhere(lambda: self._share_out(folder, present))

    def restore(self, saved: Saved | None) -> None:
        for experts, synchronizer in self._synchronizers.items():
            Saver(synchronizer).restore(saved.by_experts[experts] if saved else None)
        optimizer = self._reduction.optimizer
        if not saved or saved.optimizer is None:
            return
        if not self._backend.nodes:
            optimizer.load_state_dict(saved.optimizer)
            return
        for master, state in zip(self._backend.masters(), saved.optimizer["masters"], strict=True):
            for key, value in state.items():
                if torch.is_tensor(held := optimizer.state[master].get(key)):
                    held.copy_(value)  # In place, since DeepSpeed holds views of it.
                else:
                    optimizer.state[master][key] = value

    def _own_optimizer(self) -> dict[str, Any] | None:
        synchronizer = next(iter(self._synchronizers.values()))
        if not (self._backend.nodes and synchronizer.method.traits.local):
            return Saver(synchronizer).own_optimizer()
        state = self._reduction.optimizer.state
        return files.plain({"masters": [state.get(each, {}) for each in self._backend.masters()]})

    def _needs_nodes(self, folder: Path, present: list[int]) -> bool:
        if self._rank != present[0] or self._backend.nodes or not self._backend.partitioned:
            return False
        with self._reading(folder, self._rank, mmap=True) as content:
            return "" in content["teams"] and Saver(self._synchronizers[""]).needs_nodes(
                content["teams"][""]
            )

    def _share_out(self, folder: Path, present: list[int]) -> Saved:
        synchronizer = self._synchronizers[""]
        first = self._peek(folder, present[0])
        place, before, node_size = (
            Saver(synchronizer).place_for(first),
            first.ranks,
            first.node_size,
        )
        del first
        # A host that has failed takes its disk along, and is the usual reason to resume on others.
        nodes = {rank // node_size for rank in present}
        lost = [r for r in range(before) if r // node_size not in nodes] if node_size > 1 else []
        if (before, node_size) == (place.ranks, place.node_size) and not lost:
            return self._read(folder, self._rank, any_rank=False)  # It says what is wrong.
        if lost and self._rank == 0:
            log.warning(f"no host has the files of ranks {lost}. What they had not sent is lost.")
        ranks = [rank for rank in range(before) if rank not in lost]
        alike = [rank for rank in ranks if rank % node_size == self._rank % node_size]
        if alike and self._peek(folder, alike[0]).ranges == place.ranges:
            ranks = alike  # No other rank had any of these shards.
        states = (self._peek(folder, rank) for rank in ranks)
        return Saved({"": hand_out(Saver(synchronizer).pool(states, place.ranges), place)}, None)

    def _peek(self, folder: Path, rank: int) -> Checkpoint:
        """Read a rank's state, and leave its optimizer's on the disk."""
        return self._read(folder, rank, mmap=True).by_experts[""]

    def _read(self, folder: Path, rank: int, any_rank: bool = True, mmap: bool = False) -> Saved:
        with self._reading(folder, rank, mmap) as content:
            if content["teams"].keys() != self._synchronizers.keys():
                raise ConfigError("it was saved with other groups of experts.")
            by_experts = {
                experts: Saver(synchronizer).check_state(content["teams"][experts], any_rank)
                for experts, synchronizer in self._synchronizers.items()
            }
            return Saved(by_experts, content["optimizer"])

    def _reading(self, folder: Path, rank: int, mmap: bool) -> Any:
        advice = f" To resume with zero residuals, remove {PATTERN} there."
        return files.reading(folder / _name(rank), "teams", FORMAT, advice, mmap)


def _name(rank: int) -> str:
    return PATTERN.replace("*", str(rank))
