"""Settling an engine's nodes, before it partitions its optimizer."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ds_plugins.config import Options
from ds_plugins.gathering import gather
from ds_plugins.seams.splits import Layout, Obstacle, Split
from ds_plugins.support import refuse
from slimgrad.comm.nodes import Hosts, check_node_size, launched_host
from slimgrad.comm.transport import TorchTransport
from slimgrad.config.settings import Spec
from slimgrad.logs import on_first
from slimgrad.methods.registry import method_type


class NodeChoice:
    def __init__(self, config: Mapping[str, Any], spec: Spec, options: Options) -> None:
        self._config, self.spec, self.options = config, spec, options
        self.hosts = Hosts()  # Unless `auto` cannot follow them.
        self.layout: Layout | None = None  # If the engine itself is to work inside each node.

    @property
    def is_one_node(self) -> bool:
        return self.spec.node_size == dist.get_world_size() > 1

    def settle(self, engine: Any) -> Layout | None:
        """All ranks call it."""
        self._agree()
        if getattr(engine, "sequence_parallel_size", 1) > 1:
            raise refuse("sequence parallelism cannot be used with it. Remove one of the two.")
        if self.spec.node_size:
            check_node_size(self.spec.node_size, dist.get_world_size())
        if self.is_one_node or engine.dp_world_size == 1:
            return None
        self._engine, self._split, self._log = engine, Split(engine), on_first(dist.get_rank())
        hosts = Hosts.gather(TorchTransport(), launched_host(), engine.device)
        size = self._holding_tensors(hosts) if self._split.tensor_ranks > 1 else None
        size = size or self.spec.node_size or hosts.node_size
        # Even one rank must then be a node, or those weights would cross the link in every step.
        gathers_frozen = len(hosts.sizes) > 1 and _gathers_mostly_frozen(engine)
        has_nodes = size > 1 or (gathers_frozen and not self.spec.node_size)
        if has_nodes and (obstacle := self._obstacle(size)):
            self._give_up(size, obstacle, hosts)
            size, has_nodes = 1, False
        elif size == hosts.node_size:
            self.hosts = hosts
        if has_nodes and (engine.zero_optimization() or not self._split.is_plain):
            self.layout = self._split.layout(size)
        self._tell_of_partitions(hosts, gathers_frozen)
        return self.layout

    def _holding_tensors(self, hosts: Hosts) -> int:
        """Only inside a node can ranks keep equal what is not split, so there must be nodes."""
        given, world = self.spec.node_size, dist.get_world_size()
        least = world // self._engine.dp_world_size
        if given and given > 1:
            return given
        sizes = [n for n in range(least, world, least) if world % n == 0]
        fitting = [n for n in sizes if not self._split.obstacle(n)]
        size = hosts.node_size if hosts.node_size in fitting else min(fitting, default=0)
        if obstacle := self._obstacle(size or max(hosts.node_size, least)):
            raise refuse(
                f"tensor parallelism needs nodes, which cannot be used with {obstacle.what}. "
                f"{obstacle.fix}."
            )
        if given:
            unable = method_type(self.spec).why_not_over_nodes(self.spec, False)
            fix = f"{unable}. Use auto" if unable else f"node_size is 1. Write node_size={size}"
            raise refuse(f"tensor parallelism needs nodes that hold a whole model, but {fix}.")
        if size != hosts.node_size:
            self._log.info(
                f"auto takes node_size={size}, since tensor parallelism needs nodes, and these "
                "are the smallest that hold a whole model"
            )
        return size

    def _obstacle(self, node_size: int) -> Obstacle | None:
        options, is_auto = self.options, self.spec.method == "auto"
        keys = {
            "checkpoint.writer": self._config.get("checkpoint", {}).get("writer"),
            f"weights={options.weights}, since weights stay in the node": options.weights
            != "dense",
            "hold_gradients=false, since nothing is held": not options.hold_gradients,
            "residual=bf16 under auto": options.residual == "bf16" and is_auto,
        }
        found = (Obstacle(key, "Remove that key") for key, present in keys.items() if present)
        return next(found, None) or self._split.obstacle(node_size)

    def _give_up(self, size: int, obstacle: Obstacle, hosts: Hosts) -> None:
        if self.spec.node_size:
            other = ", or write node_size=1" * (self._split.tensor_ranks == 1)
            raise refuse(
                f"node_size={size} cannot be used with {obstacle.what}. {obstacle.fix}{other}."
            )
        self._log.warning(
            f"auto would compress only between the {len(hosts.sizes)} hosts, but cannot with "
            f"{obstacle.what}. It takes node_size=1, which saves fewer bytes and keeps a whole "
            f"residual on each rank. {obstacle.fix}, or write node_size=1 to silence this."
        )

    def _tell_of_partitions(self, hosts: Hosts, gathers_frozen: bool) -> None:
        """Now, since partitioning may run out of memory."""
        layout, log, engine = self.layout, self._log, self._engine
        if layout and engine.zero_optimization():
            ranks = layout.inside[""].size()
            escape = ". node_size=1 stops that" * (self._split.tensor_ranks == 1)
            if layout.node_size == 1:
                log.warning(
                    "most weights are frozen, so auto keeps the whole model on each rank, where "
                    f"ZeRO stage 3 would gather it from other hosts in every step{escape}"
                )
            else:
                log.info(
                    f"ZeRO partitions over {ranks} rank(s) of each node, so its share on a rank "
                    f"is {engine.dp_world_size // ranks}x stock's{escape}"
                )
        stays = layout and (
            hosts.node_size % layout.node_size == 0 or layout.inside[""].size() == 1
        )
        if gathers_frozen and not stays:
            log.warning(
                "most weights are frozen, and ZeRO stage 3 gathers them from other hosts in every "
                'step, uncompressed. If one host can hold the model, write just "auto", with no '
                "other key, or use stage 2."
            )

    def _agree(self) -> None:
        entries = gather(f"{self.spec} with {self.options}")
        for rank, entry in enumerate(entries):
            if entry != entries[0]:
                raise refuse(f"rank 0 has {entries[0]}, but rank {rank} has {entry}. Use one file.")


def _gathers_mostly_frozen(engine: Any) -> bool:
    trains = engine.basic_optimizer is not None
    surplus = sum(
        getattr(p, "ds_numel", p.numel()) * (-1 if trains and p.requires_grad else 1)
        for p in engine.module.parameters()
    )
    return bool(engine.zero_optimization_partition_weights()) and any(gather(surplus > 0))
