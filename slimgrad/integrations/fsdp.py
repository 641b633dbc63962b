"""The FSDP2 hook. FSDP shards and reduces inside a node, and slimgrad replaces its all-reduce."""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from slimgrad.comm.agreement import agree
from slimgrad.comm.background import reaching
from slimgrad.comm.nodes import Nodes, apart
from slimgrad.comm.side_channel import over_store
from slimgrad.config.parsing import SpecLike
from slimgrad.config.settings import Spec
from slimgrad.diagnostics.meter import ring_bytes
from slimgrad.drivers.driver import Engine
from slimgrad.errors import ConfigError
from slimgrad.integrations import fsdp_seam
from slimgrad.integrations.handle import Handle
from slimgrad.integrations.loss_scale import LossScale
from slimgrad.methods.auto import AutoSpec
from slimgrad.methods.registry import parse_spec
from slimgrad.optimizer.ensemble import Optimizers, OptimizersLike
from slimgrad.patching import before_forward
from slimgrad.synchronizer import Synchronizer


def register_fsdp_hook(model: torch.nn.Module, optimizer: OptimizersLike, spec: SpecLike) -> "Hook":
    """Compress what a model under `fully_shard` sends along its 2-D mesh's replicate dimension.

    Call it on every rank, once the model has its weights and before the first backward pass.
    `optimizer` may be a list. One that is made later is followed from its first step on.

    Raises:
        ConfigError: for a bad spec, or one that cannot work with this model or optimizer.
    """
    optimizers = Optimizers(optimizer, "Call register_fsdp_hook(model, optimizer, spec)")
    make = partial(Hook, fsdp_seam.Sharded(model), optimizers)
    return Handle.maker(make, model, parse_spec(spec))


class Hook(Handle):
    def __init__(self, sharded: fsdp_seam.Sharded, optimizers: Optimizers, spec: Spec) -> None:
        super().__init__()
        self._shards = sharded.shards(optimizers.groups())
        self._trained = [shard for shard in self._shards if shard.held.requires_grad]
        device = self._shards[0].weights.device
        whole, *others = sharded.process_groups()
        everyone, inside, between = (
            reaching(group, sharded.device, device) for group in (apart(whole), *others)
        )
        agree(everyone, [f"spec {spec}"], False, device)
        if spec.node_size == 1 and not isinstance(spec, AutoSpec):  # The default.
            spec = replace(spec, node_size=inside.size)
        elif spec.node_size not in (None, inside.size):
            raise ConfigError(
                f"node_size={spec.node_size}, but the mesh shards over {inside.size} ranks. "
                "Leave the key out."
            )
        self._nodes = Nodes(inside, between)
        names = [shard.name for shard in self._trained]
        engine = Engine(
            side_channel=over_store(everyone, device),
            shutdowns=[(dist, "destroy_process_group")],
            before_update=self._reduce,
            nodes=self._nodes,
        )
        self._synchronizer = Synchronizer(spec, everyone, optimizers, self._shards, names, engine)
        if self._synchronizer.is_alone():
            return
        self._waiting = False  # Gradients have been reduced inside the node, and no further.
        self._scale = LossScale(self._synchronizer.optimizers, self._reduce)
        self._installed.callback(self._scale.remove)
        calls = self._on_gather, self._on_scatter, self._on_end
        self._installed.callback(
            sharded.take_over(*calls, self._synchronizer.step.before_accumulating)
        )
        self._installed.callback(before_forward(sharded.model, self._on_forward))
        self._synchronizer.attach()

    def _refreshed(self) -> Synchronizer:
        """Take in parameters that were unfrozen. None ever leaves."""
        known = set(self._trained)
        trained = [shard for shard in self._shards if shard in known or shard.held.requires_grad]
        if len(trained) > len(known):
            self._trained = trained
            self._attached().regroup(self._shards, [shard.name for shard in trained])
        return self._attached()

    def _on_forward(self) -> None:
        self._attached().step.before_forward(communicates=torch.is_grad_enabled())

    def _on_gather(self, size: int) -> None:
        self._attached().meter.count_inside(size - size // self._nodes.inside.size)

    def _on_scatter(self, size: int, onward: bool) -> None:
        meter, (inside, between) = self._attached().meter, self._nodes
        meter.count_inside(size * (inside.size - 1))
        meter.count_stock(ring_bytes(size, between.size) * inside.size * onward)

    def _on_end(self, onward: bool) -> None:
        self._scale.see_gradient()
        self._waiting = True
        if onward:
            self._reduce()

    @torch.no_grad()
    def _reduce(self) -> None:
        if not self._waiting:
            return
        self._waiting, step = False, self._refreshed().step
        step.scale_by(self._scale.value)
        unused = {s: torch.zeros_like(s.held) for s in self._trained if s.held.grad is None}
        for shard in reversed(self._trained):
            gradient = unused[shard] if shard.held.grad is None else shard.held.grad
            step.submit(shard.name, shard.cut(gradient))
        step.finish()
        unused = {shard: zeros for shard, zeros in unused.items() if shard.held.requires_grad}
        if unused:  # Other nodes, or a residual, may have given them a gradient.
            found = torch.stack([shard.cut(zeros).any() for shard, zeros in unused.items()])
            anywhere = self._nodes.inside.all_reduce("unused", found.float())().tolist()
            for (shard, gradient), has_one in zip(unused.items(), anywhere, strict=True):
                shard.held.grad = gradient if has_one else None
