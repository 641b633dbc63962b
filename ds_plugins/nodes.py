"""Settling an engine's nodes, before it partitions its optimizer."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ds_plugins.config import Options
from ds_plugins.support import refuse
from slimgrad.comm.nodes import Hosts, check_node_size, launched_host
from slimgrad.comm.transport import TorchTransport
from slimgrad.config.settings import Spec
from slimgrad.logs import log


class NodeChoice:
    def __init__(self, config: Mapping[str, Any], spec: Spec, options: Options) -> None:
        self._config, self.spec, self.options = config, spec, options
        self.hosts = Hosts()

    @property
    def is_one_node(self) -> bool:
        return self.spec.node_size == dist.get_world_size() > 1

    @property
    def node_size(self) -> int:
        return 1 if self.is_one_node else self.spec.node_size or self.hosts.node_size

    def settle(self, engine: Any) -> int:
        """Return the size of a node. All ranks call it."""
        self._agree()
        hosts = Hosts.gather(TorchTransport(), launched_host(), engine.device)
        obstacle, given = self._obstacle(engine), self.spec.node_size
        if given:
            check_node_size(given, dist.get_world_size())
            if given > 1 and obstacle:
                raise refuse(f"node_size={given} cannot be used with {obstacle}. Remove one.")
        elif not obstacle:
            self.hosts = hosts
        elif hosts.node_size > 1 and dist.get_rank() == 0:
            log.warning(
                f"auto would compress only between the {len(hosts.sizes)} hosts, but "
                f"cannot with {obstacle}. It takes node_size=1, which saves fewer bytes and keeps "
                "a whole residual on each rank. Write node_size=1 to silence this."
            )
        if self.node_size > 1 and engine.zero_optimization() and dist.get_rank() == 0:
            log.info(  # Now, since partitioning may run out of memory.
                f"ZeRO partitions over each node's {self.node_size} ranks, so its share on a rank "
                f"is {dist.get_world_size() // self.node_size}x stock's. node_size=1 stops that"
            )
        return self.node_size

    def _obstacle(self, engine: Any) -> str | None:
        options, is_auto = self.options, self.spec.method == "auto"
        obstacles = {
            "a pipeline": engine.pipeline_parallelism,
            "experts": engine.has_moe_layers,
            "an mpu or a mesh of the script's own": engine.mpu
            or engine.dp_world_size < dist.get_world_size(),
            "checkpoint.writer": self._config.get("checkpoint", {}).get("writer"),
            f"weights={options.weights}, since weights stay in the node": options.weights
            != "dense",
            "hold_gradients=false, since nothing is held": not options.hold_gradients,
            "residual=bf16 under auto": options.residual == "bf16" and is_auto,
        }
        return next((name for name, present in obstacles.items() if present), None)

    def _agree(self) -> None:
        entries: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(entries, f"{self.spec} with {self.options}")
        for rank, entry in enumerate(entries):
            if entry != entries[0]:
                raise refuse(f"rank 0 has {entries[0]}, but rank {rank} has {entry}. Use one file.")
