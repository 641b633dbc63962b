"""What a rank works on, and with whom, for a given size of node."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from slimgrad.comm.nodes import check_node_size, split
from slimgrad.config.settings import Spec
from slimgrad.diagnostics.meter import Meter
from slimgrad.drivers.driver import Engine
from slimgrad.layout.buckets import Bucket, Parameter, plan
from slimgrad.layout.shards import ParameterShard, Place, by_rows
from slimgrad.layout.state import Served, Store, Whole
from slimgrad.methods.method import Method
from slimgrad.methods.registry import check_over_nodes, method_type
from slimgrad.work.copies import Copies
from slimgrad.work.replica import Replica


class Placement:
    def __init__(self, engine: Engine, everyone: Meter) -> None:
        self._engine, self._everyone = engine, everyone

    def node_size(self, spec: Spec, given: int | None, saved: Place | None = None) -> int:
        """Settle it for a spec that finds its nodes. A resumed run on the same ranks keeps them."""
        if self._engine.nodes:
            return self._engine.nodes.inside.size
        if given or self._engine.sharded:
            return given or 1
        if saved and saved.node_size < saved.ranks == self._everyone.size:
            return saved.node_size
        able = not method_type(spec).why_not_over_nodes(spec, True)
        return self._engine.hosts.node_size if able else 1

    def check(self, spec: Spec) -> None:
        if spec.node_size > 1 or self._engine.nodes:
            check_node_size(spec.node_size, self._everyone.size)
            check_over_nodes(spec, whole_model=not self._engine.nodes)

    def connect(self, node_size: int) -> tuple[Meter, Meter | None]:
        """Return the transports between the nodes and inside this one. All ranks call it."""
        everyone, nodes = self._everyone, self._engine.nodes
        everyone.crossing = 1 / node_size
        if node_size == 1:
            return everyone, None
        if not nodes:
            own = self._engine.split
            nodes = own(node_size) if own else split(everyone.transport, node_size)
        return everyone.over(nodes.between, 1.0), everyone.over(nodes.inside, 0.0)

    def place(self, parameters: Iterable[Parameter], node_size: int) -> Place:
        shards = self.shards(parameters, node_size)
        ranges = {shard.name: shard.range for shard in shards if isinstance(shard, ParameterShard)}
        return Place(self._everyone.rank, self._everyone.size, node_size, ranges)

    def buckets(
        self,
        method: Method[Any, Any],
        trained: Sequence[Parameter],
        dense: Collection[str],
        few: int,
    ) -> tuple[list[Bucket], list[Bucket]]:
        """Return the method's buckets, and those of parameters that it cannot serve.

        Buckets with fewer entries than `few` travel dense.
        """
        spec = method.spec
        unoptimized = {
            p.name: p for p in trained if p.group is None and method.traits.follows_optimizer
        }
        own = method.bucketed([p for p in trained if p.name not in unoptimized])
        shards, rest = (self.shards(each, spec.node_size) for each in (own, unoptimized.values()))
        return (
            plan(shards, spec.bucket_size, dense, method.sections, few),
            plan(rest, spec.bucket_size, unoptimized),
        )

    def store(
        self, method: Method[Any, Any], whole: Whole | None = None, served: Served | None = None
    ) -> Store:
        narrow, everyone = ("residual",) if self._engine.narrow_residual else (), self._everyone
        node, nodes = (n // method.spec.node_size for n in (everyone.rank, everyone.size))
        return Store(node, nodes, method.roles, whole or {}, served or {}, narrow)

    def replica(
        self, spec: Spec, trained: Sequence[Parameter], inside: Meter | None
    ) -> Replica | Copies | None:
        overlaps = self._engine.overlaps
        if inside is None:
            return None
        if not self._engine.nodes:
            return Replica(inside, trained, spec.bucket_size)
        shared = any(parameter.name in overlaps.own for parameter in trained)
        return Copies(inside, trained, spec.bucket_size, overlaps) if shared else None

    def shards(self, parameters: Iterable[Parameter], node_size: int) -> list[Parameter]:
        if self._engine.nodes or node_size == 1:
            return list(map(self._engine.overlaps.narrow, parameters))
        return [by_rows(p, self._everyone.rank % node_size, node_size) for p in parameters]
