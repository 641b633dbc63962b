"""The FSDP2 hook. FSDP shards and reduces inside a node, and slimgrad replaces its all-reduce."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from slimgrad.comm.agreement import agree, gather_json, on_all_ranks
from slimgrad.comm.background import reaching
from slimgrad.comm.nodes import Hosts, Nodes, apart, group_of, launched_host
from slimgrad.comm.side_channel import over_store
from slimgrad.comm.transport import Transport
from slimgrad.config.parsing import SpecLike
from slimgrad.config.settings import Spec
from slimgrad.diagnostics.meter import ring_bytes
from slimgrad.drivers.driver import Engine
from slimgrad.drivers.lead import LeadDriver
from slimgrad.errors import ConfigError
from slimgrad.integrations import fsdp_seam
from slimgrad.integrations.fsdp_layout import Placed, shard_of, team_of
from slimgrad.integrations.fsdp_splitting import unsplit_traffic
from slimgrad.integrations.fsdp_unused import Unused
from slimgrad.integrations.fsdp_weights import digest
from slimgrad.integrations.handle import Handle
from slimgrad.integrations.loss_scale import LossScale
from slimgrad.layout.overlaps import Overlaps
from slimgrad.logs import on_first
from slimgrad.methods.registry import parse_spec
from slimgrad.optimizer.ensemble import Optimizers, OptimizersLike
from slimgrad.patching import before_forward
from slimgrad.synchronizer import Synchronizer
from slimgrad.work.copies import find_overlaps


def register_fsdp_hook(model: torch.nn.Module, optimizer: OptimizersLike, spec: SpecLike) -> "Hook":
    """Compress what a model under `fully_shard` sends along its mesh's replicate dimension.

    Call it on every rank, once the model has its weights and before the first backward pass.
    `optimizer` may be a list. One that is made later is followed from its first step on.

    Raises:
        ConfigError: for a bad spec, or one that cannot work with this model or optimizer.
    """
    optimizers = Optimizers(optimizer, "Call register_fsdp_hook(model, optimizer, spec)")
    make = partial(Hook, fsdp_seam.Sharded(model), optimizers)
    return Handle.maker(make, model, parse_spec(spec))


def given_node_size(spec: Spec) -> int | None:
    """Most methods' default of 1 stands for none here."""
    return None if spec.node_size == 1 and not spec.finds_nodes else spec.node_size


class Hook(Handle):
    def __init__(self, sharded: fsdp_seam.Sharded, optimizers: Optimizers, spec: Spec) -> None:
        super().__init__()
        self._left_gathered = False  # By a forward pass in training mode that had no backward.
        placed, groups, known = sharded.parameters(), optimizers.groups(), sharded.process_groups()
        team, widest = team_of(placed), max((p.row for p in placed), key=len)
        self._shards = [shard_of(p, groups.get(p.tensor), widest) for p in placed]
        if not any(shard.group is not None for shard in self._shards):
            raise ConfigError(
                "the optimizer has none of the sharded parameters. Make it after fully_shard, and "
                "add any adapters before."
            )
        self._trained = [shard for shard in self._shards if shard.held.requires_grad]
        device = self._shards[0].weights.device

        def group(ranks: Sequence[int]) -> dist.ProcessGroup:
            return known.get(tuple(ranks)) or group_of(ranks)

        everyone = reaching(apart(group_of(team)), sharded.device, device)
        agree(everyone, [f"spec {spec}"], False, device)
        self._replicas = len(replicas := placed[0].replicas)
        size = _node_size(spec, everyone, len(team) // len(replicas), device)
        spec = spec if spec.finds_nodes else replace(spec, node_size=size)
        node, place = divmod(everyone.rank, size)
        own, peers = team[node * size :][:size], team[place::size]
        self._nodes = Nodes(*(reaching(group(r), sharded.device, device) for r in (own, peers)))
        on_all_ranks(everyone, device, partial(self._check_names, own, device))
        overlaps = find_overlaps(self._nodes.inside, self._shards)
        on_all_ranks(everyone, device, partial(self._check_copies, placed, overlaps, own, device))
        engine = Engine(
            side_channel=over_store(everyone, device),
            shutdowns=[(dist, "destroy_process_group")],
            before_update=self._reduce,
            stage=3,
            # On a CPU, FSDP waits for each collective.
            stock_buckets=1 if device.type == "cpu" else len(fsdp_seam.groups_in(sharded.model)),
            unsplit=unsplit_traffic(sharded.model),
            nodes=self._nodes,
            overlaps=overlaps,
        )
        names = [shard.name for shard in self._trained]
        self._synchronizer = Synchronizer(spec, everyone, optimizers, self._shards, names, engine)
        if self._synchronizer.is_alone():
            return
        self._waiting = False  # Gradients have been reduced inside the node, and no further.
        self._model = weakref.ref(sharded.model)
        self._scale = LossScale(self._synchronizer.optimizers, self._reduce)
        self._installed.callback(self._scale.remove)
        self.before_accumulating = self._synchronizer.step.before_accumulating
        near = [rank for rank in replicas if rank in own]
        self._installed.callback(sharded.take_over(self, group(near) if near[1:] else None))
        self._unused = Unused(self._nodes.inside, placed, own, len(near), device)
        self._installed.callback(before_forward(sharded.model, self._on_forward))
        self._synchronizer.attach()

    def average_parameters(self) -> None:
        super().average_parameters()
        self._drop_own_weights()

    def before_pass(self) -> None:
        model = self._model()
        assert model is not None
        if not model.training and (driver := self._drop_own_weights()):
            driver.average(keep_edits=True)
        self._left_gathered = model.training

    def on_gather(self, sent: int) -> None:
        self._attached().meter.count_inside(sent)

    def on_scatter(self, size: int, shards: int, onward: bool) -> None:
        meter, near = self._attached().meter, self._replicas // self._nodes.between.size
        meter.count_inside(size * (shards - 1) + ring_bytes(size, near))
        stock = ring_bytes(size, self._replicas) * meter.size // self._replicas
        meter.count_stock(stock * onward, passes=2)
        self._waiting = True

    def after_backward(self, onward: bool) -> None:
        self._scale.see_gradient()
        self._left_gathered = False
        if onward:
            self._reduce()

    def _check_names(self, node: list[int], device: torch.device) -> None:
        own = [shard.name for shard in self._shards]
        for rank, told in enumerate(gather_json(self._nodes.inside, "names", own, device)):
            if lacking := set(own).difference(told):
                raise ConfigError(
                    f"rank {dist.get_rank()} has '{min(lacking)}', and rank {node[rank]} does not. "
                    "All ranks need the same names: number each rank's own experts from 0, or "
                    "stack them in a DTensor."
                )

    def _check_copies(
        self, placed: Sequence[Placed], overlaps: Overlaps, node: list[int], device: torch.device
    ) -> None:
        """No mesh says what a plain tensor is on the other ranks of tensor parallelism."""
        unknown = (p for p in placed if p.name in overlaps.own and not p.ranks.issuperset(node))
        own = {p.name: digest(p.tensor) for p in unknown}
        for rank, told in enumerate(gather_json(self._nodes.inside, "copies", own, device)):
            for name, held in ((name, overlaps.held[name]) for name in own):
                if held[rank] == held[overlaps.rank] and told[name] != own[name]:
                    raise ConfigError(
                        f"'{name}' is no DTensor, so it counts as replicated over tensor-parallel "
                        f"ranks, but ranks {dist.get_rank()} and {node[rank]} hold different "
                        "values. Give them one seed, or make it a DTensor before fully_shard."
                    )

    def _refreshed(self) -> Synchronizer:
        """Take in parameters that were unfrozen. None ever leaves."""
        if len(self._trained) < len(self._shards):
            known = set(self._trained)
            trained = [s for s in self._shards if s in known or s.held.requires_grad]
            if len(trained) > len(known):
                self._trained = trained
                self._attached().regroup(self._shards, [shard.name for shard in trained])
        return self._attached()

    def _on_forward(self) -> None:
        self._attached().step.before_forward(communicates=torch.is_grad_enabled())

    def _drop_own_weights(self) -> LeadDriver[Any] | None:
        """eval() cannot drop those that FSDP has left gathered, as one rank alone may call it."""
        driver = self._synchronizer and self._synchronizer.step.driver
        if not (self._left_gathered and isinstance(driver, LeadDriver)):
            return None
        fsdp_seam.reshard(self._model())
        self._left_gathered = False
        return driver

    @torch.no_grad()
    def _reduce(self) -> None:
        if not self._waiting:
            return
        self._waiting, step = False, self._refreshed().step
        step.scale_by(self._scale.value)
        unused = {}
        for shard in reversed(self._trained):
            if (gradient := shard.held.grad) is None:
                gradient = unused[shard] = torch.zeros_like(shard.held)
            step.submit(shard.name, shard.cut(gradient))
        step.finish()
        self._unused.hand_over({s: zeros for s, zeros in unused.items() if s.held.requires_grad})


def _node_size(spec: Spec, everyone: Transport, replica: int, device: torch.device) -> int:
    """A node is whole replicas, each of `replica` ranks. All ranks call it."""
    if given := given_node_size(spec):
        if given % replica or everyone.size % given:
            raise ConfigError(
                f"node_size={given}, but the mesh shards over {replica} of {everyone.size} ranks, "
                "and a node holds whole replicas. Leave the key out."
            )
        return given
    hosts = Hosts.gather(everyone, launched_host(), device)
    if len(hosts.sizes) > 1 and hosts.node_size % replica:
        on_first(everyone.rank).warning(
            f"a replica of the model has {replica} ranks, which span hosts, so what the engine "
            "sends among them crosses the slow link dense. Shard and split the model over a number "
            f"of ranks that divides {hosts.node_size}. Write node_size={replica} to silence this."
        )
        return replica
    return max(hosts.node_size, replica) if spec.finds_nodes else replica
