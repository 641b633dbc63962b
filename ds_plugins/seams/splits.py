"""How an engine splits one model over its ranks, and whether a node can hold all of it."""

import weakref
from typing import Any, NamedTuple

import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param
from deepspeed.utils.bwc import bwc_tensor_model_parallel_world_size

from ds_plugins.gathering import gather
from slimgrad.comm.nodes import job_groups
from slimgrad.comm.transport import timeout_of
from slimgrad.optimizer.ensemble import held_by

Holders = dict[str, Any]  # The ranks that hold the same tensors: for "" and each group of experts.

# By the job's own group, so that they end with it.
_groups: "weakref.WeakKeyDictionary[object, dict[tuple[int, ...], Any]]"
_groups = weakref.WeakKeyDictionary()


class Obstacle(NamedTuple):
    what: str
    fix: str


class Layout(NamedTuple):
    """Nodes, each of which the engine takes for a whole job when it reduces and partitions."""

    node_size: int
    inside: Holders
    everywhere: Holders


def experts_of(p: Any) -> str:
    """Name its group of experts, or give "" if all replicas hold it."""
    return p.group_name if is_moe_param(p) else ""


class Split:
    """All ranks make each call."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.is_plain = not (engine.mpu or engine.has_moe_layers)
        self.tensor_ranks: int = bwc_tensor_model_parallel_world_size(engine.mpu)
        experts = set(map(experts_of, engine.module.parameters())) - {""}
        self._holders: Holders = {"": engine.data_parallel_group or dist.group.WORLD}
        self._holders |= {name: engine.expert_data_parallel_group[name] for name in sorted(experts)}

    def obstacle(self, node_size: int) -> Obstacle | None:
        return next(filter(None, gather(self._own_obstacle(node_size))), None)

    def layout(self, node_size: int) -> Layout:
        node = dist.get_rank() // node_size
        own = {
            name: tuple(r for r in dist.get_process_group_ranks(group) if r // node_size == node)
            for name, group in self._holders.items()
        }
        made, whole = _groups.setdefault(dist.group.WORLD, {}), job_groups(node_size)[0]
        for ranks in sorted({ranks for told in gather([*own.values()]) for ranks in told}):
            if len(ranks) < node_size and ranks not in made:
                made[ranks] = dist.new_group(ranks, timeout_of(dist.group.WORLD))
        inside = {name: made[r] if len(r) < node_size else whole for name, r in own.items()}
        return Layout(node_size, inside, self._holders)

    def _own_obstacle(self, node_size: int) -> Obstacle | None:
        engine, rank, world = self._engine, dist.get_rank(), dist.get_world_size()
        peers = set(range(rank % node_size, world, node_size))

        def stays(holders: Any, parts: Any) -> bool:
            nodes = {r // node_size for r in dist.get_process_group_ranks(parts)} if parts else ()
            return len(nodes) < 2 and peers <= set(dist.get_process_group_ranks(holders))

        stages = engine.module.topology().get_dim("pipe") if engine.pipeline_parallelism else 1
        if engine.dp_world_size * stages * self.tensor_ranks != world:
            return Obstacle(
                "an mpu or a mesh that splits the job by more than tensors",
                "For a pipeline, use DeepSpeed's PipelineModule",
            )
        parts = engine.mpu.get_model_parallel_group() if engine.dp_world_size < world else None
        if not stays(self._holders[""], parts):
            return self._across_nodes(stages, node_size)
        for name, holders in self._holders.items():
            if name and not stays(holders, engine.expert_parallel_group[name]):
                return Obstacle(
                    "experts that are spread over several nodes",
                    f"Take an ep_size that divides {max(node_size // self.tensor_ranks, 1)}, and "
                    "leave use_data_before_expert_parallelism off",
                )
        return None if self.is_plain or engine.zero_optimization() else self._at_stage_0()

    def _across_nodes(self, stages: int, node_size: int) -> Obstacle:
        if stages == 1:
            return Obstacle(
                "tensors that are split over several nodes",
                f"Split them over consecutive ranks, whose number divides {node_size}",
            )
        axes, dims = ["data", "pipe"], [self._engine.dp_world_size, stages]
        if self.tensor_ranks > 1:
            axes, dims = [*axes, "model"], [*dims, self.tensor_ranks]
        fix = f"give PipelineModule topology=ProcessTopology({axes}, {dims})"
        if node_size % (stages * self.tensor_ranks):
            fix = (
                f"take stages that fit in {node_size} ranks, and give PipelineModule a "
                f"ProcessTopology with the axes {axes}"
            )
        return Obstacle("a pipeline whose stages lie in several nodes", f"To keep it in one, {fix}")

    def _at_stage_0(self) -> Obstacle | None:
        """The method works on flat views of what the optimizer holds, as it does under ZeRO."""
        own = set(self._engine.module.parameters())
        held = set(held_by(self._engine.basic_optimizer))
        if any(p.requires_grad for p in own ^ held):
            return Obstacle(
                "an optimizer that does not hold just the model's trained parameters",
                "Give it those, and freeze the others",
            )
        if not all(p.is_contiguous() for p in held):
            return Obstacle("weights that are not contiguous", "Make them so, or use ZeRO stage 1")
        return None
