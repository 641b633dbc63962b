"""The ranks' own files in a checkpoint, and sharing them out among other ranks."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ds_plugins.reduction import Reduction
from ds_plugins.regrouping import into_nodes
from ds_plugins.seams.backend import Backend
from ds_plugins.seams.nodes import InsideNode
from slimgrad.checkpoint import files
from slimgrad.checkpoint.disks import Disks
from slimgrad.checkpoint.format import Checkpoint
from slimgrad.checkpoint.resizing import hand_out
from slimgrad.checkpoint.saver import Saver
from slimgrad.errors import ConfigError
from slimgrad.logs import log
from slimgrad.methods.auto import CHOICES
from slimgrad.methods.registry import method_type, parse_spec

FORMAT = 3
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
        is_first = rank == present[0]
        told = disks.everywhere(lambda: self._survey(folder, rank) if is_first else None)
        had_nodes, had_groups, needs_nodes = next(filter(None, disks.gather(told)), (False,) * 3)
        # Without nodes, pipelines and experts leave no telling which files belong together.
        if self._synchronizers.keys() != {""} or self._synchronizers[""].meter.size != world:
            if had_nodes:
                return None
            return disks.everywhere(lambda: self._read(folder, rank, any_rank=False))
        synchronizer = self._synchronizers[""]
        if needs_nodes:
            return None
        if had_groups and isinstance(backend := self._backend, InsideNode):
            if present != [*range(world)]:
                return None
            disks.fetch(folder, lambda _, name: bool(_NAME.fullmatch(name)))
            return disks.everywhere(lambda: self._into_nodes(folder, backend))
        own = disks.everywhere(lambda: self._read(folder, rank) if rank in present else None)
        fits = own and own.by_experts[""].place == Saver(synchronizer).place_for(own.by_experts[""])
        if all(disks.gather(bool(fits))):
            return own
        del own
        disks.fetch(folder, lambda _, name: bool(_NAME.fullmatch(name)))
        return disks.everywhere(lambda: self._share_out(folder, present))

    def restore(self, saved: Saved | None) -> None:
        for index, (experts, synchronizer) in enumerate(self._synchronizers.items()):
            if saved and not (index or self._backend.nodes):  # They all have one optimizer.
                Saver(synchronizer).take_up(saved.by_experts[experts], saved.optimizer, True)
            else:
                Saver(synchronizer).restore(saved.by_experts[experts] if saved else None)
        optimizer = self._reduction.optimizer
        if not (saved and saved.optimizer and self._backend.nodes):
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
            return Saver(synchronizer).optimizer_part()
        state = self._reduction.optimizer.state
        return files.plain({"masters": [state.get(each, {}) for each in self._backend.masters()]})

    def _survey(self, folder: Path, rank: int) -> tuple[bool, bool, bool]:
        """Say if it was saved over nodes, if by groups of ranks, and if only nodes can go on."""
        running = next(iter(self._synchronizers.values()))
        with self._reading(folder, rank, mmap=True) as content:
            saved = next(iter(content["teams"].values()))
            if not saved.get("ranges"):
                is_split = self._backend.replicas < dist.get_world_size()
                return False, is_split or content["teams"].keys() != {""}, False
            if not (running.selection.is_auto and saved["method"] in CHOICES):
                return True, False, False
            why_not = method_type(spec := parse_spec(saved["spec"])).why_not_sharded(spec)
            return True, False, bool(why_not) and running.context.engine.sharded

    def _into_nodes(self, folder: Path, backend: InsideNode) -> Saved:
        def read(rank: int, experts: str, check: Callable[[Checkpoint], Checkpoint]) -> Checkpoint:
            with self._reading(folder, rank, mmap=True) as content:
                if experts not in content["teams"]:
                    raise ConfigError("it was saved with other groups of experts.")
                return check(Checkpoint.from_dict(content["teams"][experts]))

        return Saved({"": into_nodes(backend, read)}, None)

    def _share_out(self, folder: Path, present: list[int]) -> Saved:
        synchronizer = self._synchronizers[""]
        first = self._peek(folder, present[0])
        place, before, node_size = (
            Saver(synchronizer).place_for(first),
            first.ranks,
            first.node_size,
        )
        had_nodes = bool(first.ranges)
        recut = had_nodes != bool(place.ranges)  # Nodes of one rank have come or gone.
        del first
        # A host that has failed takes its disk along, and is the usual reason to resume on others.
        nodes = {rank // node_size for rank in present}
        lost = [r for r in range(before) if r // node_size not in nodes] if had_nodes else []
        if (before, node_size) == (place.ranks, place.node_size) and not (lost or recut):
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
