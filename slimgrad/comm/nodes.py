"""Which ranks share a node, and the transports inside and between nodes.

A node is `node_size` consecutive ranks. Between nodes, a rank talks only to those that have its
own place in theirs.
"""

import hashlib
import math
import os
import uuid
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from slimgrad.comm.agreement import gather_bytes
from slimgrad.comm.subset import Subset
from slimgrad.comm.transport import TorchTransport, Transport, timeout_of
from slimgrad.errors import ConfigError
from slimgrad.logs import log
from slimgrad.patching import replace

# From torchrun and DeepSpeed's launcher, Open MPI, MPICH, and srun, which may have started those.
_LOCAL_RANK = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"
_LOCAL_SIZE = "LOCAL_WORLD_SIZE", "LOCAL_SIZE"

Groups = tuple[dist.ProcessGroup, dist.ProcessGroup]  # Inside, and between.

# By the job's own group, so that they end with it.
_groups: "weakref.WeakKeyDictionary[object, dict[int, Groups]]" = weakref.WeakKeyDictionary()
_copies: "weakref.WeakKeyDictionary[object, deque[dist.ProcessGroup]]" = weakref.WeakKeyDictionary()
_by_ranks: "weakref.WeakKeyDictionary[object, dict[str, Any]]" = weakref.WeakKeyDictionary()
_MOST_COPIES = 4  # On NCCL each takes memory, and scripts may wrap models over and over.


class Nodes(NamedTuple):
    inside: Transport
    between: Transport


def check_node_size(node_size: int, ranks: int) -> None:
    if ranks % node_size:
        raise ConfigError(
            f"node_size={node_size} does not divide the {ranks} ranks. Give the ranks on each "
            "host; if hosts have unequal numbers, give one that divides them all."
        )


def split(transport: Transport, node_size: int) -> Nodes:
    """Split any transport. All of its ranks must then make the same calls."""
    node, place = divmod(transport.rank, node_size)
    return Nodes(
        Subset(transport, range(node * node_size, (node + 1) * node_size), "inside"),
        Subset(transport, range(place, transport.size, node_size), "between"),
    )


def split_job(node_size: int) -> Nodes:
    """Split all ranks of torch.distributed into groups of their own. All of them call it."""
    return Nodes(*map(TorchTransport, job_groups(node_size)))


def job_groups(node_size: int) -> Groups:
    made = _groups.setdefault(dist.group.WORLD, {})
    if node_size not in made:
        grid = torch.arange(dist.get_world_size(), device="cpu").view(-1, node_size)
        timeout = timeout_of(dist.group.WORLD)
        inside, between = (
            dist.new_subgroups_by_enumeration(rows.tolist(), timeout)[0] for rows in (grid, grid.T)
        )
        made[node_size] = inside, between
    return made[node_size]


def apart(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return a group of the same ranks, in which no collective of the script's can meet ours.

    Only all ranks of a job together can safely form one. Others go on in the group that they have.
    """
    if group.size() < dist.get_world_size():
        return group
    made, backend = _copies.setdefault(dist.group.WORLD, deque()), dist.get_backend(group)
    if len(made) < _MOST_COPIES or dist.get_backend(made[0]) != backend:
        made.append(dist.new_group(timeout=timeout_of(group), backend=backend))
    else:
        made.rotate(-1)
    return made[-1]


def group_of(ranks: Sequence[int]) -> dist.ProcessGroup:
    """Return a group of these ranks, in order. Only they call it, as a pipeline's stage must.

    torch would name it by a count of earlier groups, which may differ among them, and would have
    NCCL split it off the job's group, for which all ranks must come.
    """
    made = _by_ranks.setdefault(world := c10d._get_default_group(), {})
    if len(ranks) == world.size():
        return world
    if (name := hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:16]) not in made:
        made[name] = _named_group(ranks, name)
    return made[name]


@contextmanager
def alone() -> Iterator[dist.ProcessGroup]:
    """Give a group of this rank alone."""
    group, world = _named_group([dist.get_rank()], uuid.uuid4().hex), dist.group.WORLD
    yield group
    if dist.group.WORLD is world:
        dist.destroy_process_group(group)


def _named_group(ranks: Sequence[int], name: str) -> dist.ProcessGroup:
    with ExitStack() as stack:
        stack.callback(replace(c10d, "_process_group_name", lambda *_, **__: f"slimgrad-{name}"))
        stack.callback(replace(c10d, "_get_split_source", lambda _: None))
        return dist.new_group(ranks, timeout_of(dist.group.WORLD), use_local_synchronization=True)


def launched_host() -> int:
    """Return the first rank on this host, as the launcher tells it, or 0 if it tells nothing."""

    def told(names: Sequence[str], otherwise: int) -> int:
        return int(next(filter(None, map(os.environ.get, names)), otherwise))

    rank = dist.get_rank()
    return rank - told(_LOCAL_RANK, rank) % told(_LOCAL_SIZE, dist.get_world_size())


class Hosts(NamedTuple):
    """How the launcher has placed a transport's ranks."""

    sizes: Sequence[int] = ()  # Of each run of ranks on one host.

    @classmethod
    def gather(cls, transport: Transport, host: int, device: torch.device) -> "Hosts":
        hosts = gather_bytes(transport, "host", str(host).encode(), device)
        return cls([len(list(run)) for _, run in groupby(hosts)])

    @property
    def node_size(self) -> int:
        """The largest that keeps every node on one host, or 1 if there is only one host."""
        return math.gcd(*self.sizes) if len(self.sizes) > 1 else 1

    def warn_if_unequal(self) -> None:
        if len(set(self.sizes)) > 1:
            log.warning(
                f"the hosts have {', '.join(map(str, self.sizes))} consecutive ranks, so "
                f"node_size is {self.node_size}. Give every host the same number, to save "
                "more bytes and memory."
            )
