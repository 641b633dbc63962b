"""The backends for an engine that reduces, and partitions, inside one node.

Its backward pass is stock. In the step, the method runs on each rank's fragments of the master
copies, and the engine then spreads the result inside the node.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any, cast

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from deepspeed.utils import groups
from deepspeed.utils.bwc import bwc_tensor_model_parallel_world_size

from ds_plugins.config import Options
from ds_plugins.gathering import gather
from ds_plugins.reduction import Member, Reduction
from ds_plugins.seams import blocks, flat
from ds_plugins.seams.backend import Backend, Fragment, fragments_of, require
from ds_plugins.seams.edits import Edits
from ds_plugins.seams.splits import Layout, experts_of
from slimgrad.comm.background import reaching
from slimgrad.comm.nodes import Nodes, job_groups
from slimgrad.comm.transport import TorchTransport
from slimgrad.diagnostics.meter import Meter
from slimgrad.integrations.gradients import own_dense_gradient
from slimgrad.kernels.norms import joint_norm
from slimgrad.layout.overlaps import Overlaps
from slimgrad.layout.shards import ParameterShard
from slimgrad.optimizer.ensemble import held_by
from slimgrad.patching import before_forward, intercept, replaced
from slimgrad.work.copies import find_overlaps
from slimgrad.work.mirror import of_gathered

Pieces = Mapping[int, torch.Tensor]  # Of a master copy's gradient, by offset.
Gradients = Mapping[torch.Tensor, torch.Tensor]  # Of this rank's fragments, by parameter.


class InsideNode(Backend):
    nodes: Nodes

    def __init__(self, engine: Any, layout: Layout) -> None:
        super().__init__(engine)
        self.layout, self.groups = layout, job_groups(layout.node_size)
        self.ranks, memory = groups._clone_world_group(), self.masters()[0].device
        self.nodes = Nodes(*(reaching(group, engine.device, memory) for group in self.groups))
        self._fragments = self.fragments()
        self.blocks: dict[Member, blocks.Block] = {}  # Of the members that this rank holds.
        self.starts: dict[str, int] = {}  # Where each of those lies in the whole parameter.
        self._spans: dict[Member, slice] = {}  # And what this rank has of it, in its fragment.

    def members(self) -> list[Member]:
        """List those of the whole node. The shards of another stage's are empty."""
        masters, places, tied = self.masters(), self.master_groups(), self.tied()
        own = {
            block.name: (p, block)
            for name, p in self.engine.module.named_parameters()
            if (held := self._fragments.get(p)) is not None
            for block in blocks.blocks_of(self.engine, name, p, masters[held.master].dtype, tied)
        }
        members = []
        for name, whole in blocks.wholes([b for _, b in own.values()], self.groups[0]).items():
            if name not in own:
                none = masters[0].new_empty(0, dtype=whole.example.dtype)
                none.requires_grad_(whole.example.trained)
                # With some room, a stage that trains nothing has a bucket too.
                shard = ParameterShard(name, none, 0, torch.flatten, whole.shape, 0, room=1)
                members.append(Member(none, shard, "", self.ranks))
                continue
            p, block = own[name]
            held, self.starts[name] = self._fragments[p], whole.starts[block.key]
            first, last = (
                min(max(at - held.start, 0), held.size)
                for at in (block.first, block.first + block.size)
            )
            start = self.starts[name] + min(max(held.start - block.first, 0), block.size)
            cut = functools.partial(_cut, held.offset + first, last - first)
            master, group = masters[held.master], places[held.master]
            shard = ParameterShard(name, master, group, cut, whole.shape, start)
            members.append(member := Member(p, shard, "", self.ranks))
            self.blocks[member], self._spans[member] = block, slice(first, last)
        return members

    def overlaps(self, members: Sequence[Member]) -> Overlaps:
        shards = [cast(ParameterShard, member.core) for member in members]
        if bwc_tensor_model_parallel_world_size(self.engine.mpu) > 1:
            blocks.check_copies(shards, self.groups[0])
        return find_overlaps(self.nodes.inside, shards)

    def for_own_weights(self, members: Sequence[Member], overlaps: Overlaps) -> dict[str, Any]:
        """Return the facts of `Engine` with which a rank can show the shared weights by itself."""
        blocks = {m: block for m, block in self.blocks.items() if self.is_gathered(m)}
        held = {m.name: range(b.size + (s := self.starts[m.name]))[s:] for m, b in blocks.items()}
        shards = [cast(ParameterShard, overlaps.narrow(member.core)) for member in members]
        types = {member.name: member.model for member in members}
        like = self.engine.get_data_types()[0]

        def tensors() -> dict[str, torch.Tensor]:
            return {
                member.name: _cut(block.first, block.size, member.model)
                for member, block in blocks.items()
                if member.model.numel()
            }

        def typed(name: str) -> torch.Tensor:
            dtype = types[name].dtype if name in held else like
            return torch.empty(0, dtype=dtype, device=self.engine.device)

        inside = TorchTransport(self.groups[0])
        return {
            "model_sizes": {id(member.model): b.size for member, b in self.blocks.items()},
            "publish": self.publish,
            "mirror": of_gathered(inside, shards, held, typed, tensors),
        }

    def is_gathered(self, member: Member) -> bool:
        """Say whether the model keeps it whole between steps, beside the master copy."""
        return member.model is not member.core.held

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        self.reduction, self.meter = reduction, meter

    def forget(self) -> None:
        """No gradients are held."""

    def after_step(self) -> None:
        """Tied weights are copies like any other."""

    def around_step(self, step: Callable[[Callable[[], None]], None]) -> None:
        """Around the optimizer's own, since nodes would part if a script called that directly."""
        o, stock = self.optimizer, self.optimizer.step

        @functools.wraps(stock)
        def own_step(_: Any, *args: Any, **kwargs: Any) -> None:
            with replaced(o, "step", stock):
                step(lambda: o.step(*args, **kwargs))

        self.patch(o, step=MethodType(own_step, o))  # A scheduler expects a method.

    @contextmanager
    def stepping(self) -> Iterator[None]:
        step = self.reduction.synchronizers[""].step
        on_weights = not step.rewrites_gradients
        for ranks, size in self._gradient_bytes_by_holders.items():
            self.count_pass(self.gradient_passes * size, ranks)
        self.reduce()

        def exchange() -> None:
            step.after_update()
            if on_weights:
                self.publish()

        with self.skipping(not self.reduction.finite), self.before_gathering(exchange):
            try:
                step.before_update()
                yield
            finally:
                step.abort_update()  # It does nothing after a whole step.

    @contextmanager
    def skipping(self, skip: bool) -> Iterator[None]:
        self.optimizer.overflow = False
        with super().skipping(skip), ExitStack() as stack:
            if skip and (stock := getattr(self.optimizer, "has_overflow", None)):
                # With offload it has looked already, and only at this node's gradients.
                stack.enter_context(
                    replaced(self.optimizer, "has_overflow", lambda *a, **k: stock(*a, **k) or True)
                )
            yield
        self.optimizer.overflow |= skip  # The engine has yet to look.

    def count_gather(self, size: int) -> None:
        self.count_pass(size, self.layout.inside[""].size())

    def count_pass(self, size: int, ranks: int) -> None:
        """So many ranks of the node pass these bytes around. In stock, those of all nodes would."""
        stock = size - size // (ranks * self.nodes.between.size)
        self.meter.count_inside(size - size // ranks)
        self.meter.count_stock(stock * self.layout.node_size // ranks)

    @functools.cached_property
    def _gradient_bytes_by_holders(self) -> Mapping[int, int]:
        found: Counter[int] = Counter()
        for member in self.blocks.keys() & self.reduction.trained:
            ranks = self.layout.inside[experts_of(member.model)].size()
            found[ranks] += self.blocks[member].size * self.engine.communication_data_type.itemsize
        return found

    @property
    def is_offloaded(self) -> bool:
        return bool(self.engine.zero_cpu_offload())

    def pieces(self, master: int) -> Pieces:
        """Return the node's mean gradient, in the memory from which the step will read it."""
        held = self.optimizer.averaged_gradients[master]
        found, offset = {}, 0
        for index, piece in enumerate(held):
            held[index] = piece = piece.contiguous()
            found[offset] = piece.view(-1)
            offset += piece.numel()
        return found

    def heed(self, gradients: Gradients) -> None:
        """The gradients have changed since backward."""
        if self.is_offloaded:  # Then it clips by the norms that it took on the way to the CPU.
            o = self.optimizer
            for p, gradient in gradients.items():
                o.norm_for_param_grads[o.get_param_id(p)] = joint_norm([gradient])

    def hand_back(self) -> None:
        """ZeRO's step is about to read the gradients."""

    def before_gathering(self, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Act once every master copy is updated."""

        def share() -> bool:
            action()
            for group in self.partitions():
                self.count_pass(sum(part.nbytes for part in group.shared), len(group.shared))
            return False

        return self.sharing_weights(share)

    def publish(self) -> None:
        """Copy the masters to this rank's part of the model again."""
        for group in self.partitions():
            group.shared[group.ranks.rank()].data.copy_(group.master.data)

    def gradients(self, parameters: Sequence[torch.Tensor]) -> Gradients:
        masters, pieces, offloaded = self.masters(), functools.cache(self.pieces), self.is_offloaded
        if offloaded:
            deepspeed.get_accelerator().synchronize()  # Copies to the CPU may be under way.

        def gradient(own: Fragment) -> torch.Tensor:
            if not own.size:
                return self._no_gradient
            if offloaded:
                return _cut(own.offset, own.size, cast(torch.Tensor, masters[own.master].grad))
            return pieces(own.master)[own.offset][: own.size]

        return {p: gradient(self._fragments[p]) for p in parameters}

    @torch.no_grad()
    def reduce(self) -> None:
        reduction, spans = self.reduction, self._spans
        reduction.refresh()
        own = self.gradients([m.model for m in reduction.trained if m in spans])
        gradients = {
            m: own[m.model][spans[m]] if m in spans else self._no_gradient
            for m in reduction.trained
        }
        reduction.reduce(gradients, self.loss_scale)
        self.heed(own)
        self.hand_back()

    @functools.cached_property
    def _no_gradient(self) -> torch.Tensor:
        """It has the type of other ranks' gradients, since copies are joined in one message."""
        master = self.masters()[0]
        dtype = master.dtype if self.is_offloaded else self.engine.get_data_types()[1]
        return master.new_empty(0, dtype=dtype)


class WholeGradients(InsideNode):
    """The engine all-reduces them itself, and would not ask which group its optimizer has."""

    engine_names: tuple[str, ...] = ("allreduce_no_retain",)

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)
        stock, inside, nodes = self.engine.allreduce_no_retain, self.layout.inside, self.nodes
        narrowed = {groups._get_expert_data_parallel_group(n): inside[n] for n in inside if n}

        def reduce(bucket: Any, dp_group: Any, numel_per_bucket: int, dp_world_size: float) -> None:
            group = narrowed.get(dp_group, inside[""])
            stock(bucket, group, numel_per_bucket, dp_world_size / nodes.between.size)

        self.patch(self.engine, allreduce_no_retain=reduce)


class Stage0(WholeGradients, flat.Stage0):
    """A fragment is a whole tensor here, so the node's data-parallel ranks hold copies."""

    engine_names = (*WholeGradients.engine_names, "clip_fp32_gradients")

    def masters(self) -> list[torch.Tensor]:
        return list(held_by(self.engine.basic_optimizer))

    def master_groups(self) -> list[int]:
        held = self.engine.basic_optimizer.param_groups
        return [index for index, group in enumerate(held) for _ in group["params"]]

    def fragments(self) -> dict[torch.Tensor, Fragment]:
        orders = [group for _, group in self.parameter_groups()]
        if not hasattr(self.optimizer, "fp32_groups_flat"):  # As a fused optimizer has.
            orders = [[p] for order in orders for p in order]
        found: dict[torch.Tensor, Fragment] = {}
        for master, order in enumerate(orders):
            sizes = [p.numel() for p in order]
            found |= zip(order, fragments_of(sizes, [], master, sum(sizes), 0), strict=True)
        return found

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)
        stock, self._is_reduced = self.engine.clip_fp32_gradients, False
        self._groups_at_first = self.master_groups()

        def clip() -> None:  # In fp32 it comes before the optimizer's step.
            self.reduce()
            self._is_reduced = True
            stock()

        self.patch(self.engine, clip_fp32_gradients=clip)

    def reduce(self) -> None:
        done, self._is_reduced = self._is_reduced, False
        if done:
            return
        if self.master_groups() != self._groups_at_first:
            raise RuntimeError(
                "the optimizer has other parameters than it had in initialize, and the nodes would "
                "part on them. Give it all of them from the start, frozen until they are to train."
            )
        members = self.reduction.members
        if self.engine.pipeline_parallelism and len(self.reduction.trained) < len(members):
            own = torch.tensor([m.model.requires_grad for m in members], device=self.engine.device)
            thawed = self.nodes.inside.all_reduce("thawed", own.float())().tolist()
            for member, anywhere in zip(members, thawed, strict=True):
                if member not in self.blocks:
                    member.model.requires_grad_(bool(anywhere))
        super().reduce()

    def gradients(self, parameters: Sequence[torch.Tensor]) -> Gradients:
        """One that has been frozen has none, and the optimizer must not find any."""
        return {
            p: p.new_zeros(p.numel()) if p.grad is None else own_dense_gradient(p).view(-1)
            for p in parameters
        }

    @contextmanager
    def before_gathering(self, action: Callable[[], None]) -> Iterator[None]:
        """A wrapper in 16 bits then copies the masters to the model."""
        with self.engine.basic_optimizer.register_step_post_hook(lambda *_: action()):
            yield


class Stage1And2(InsideNode, flat.Stage1And2):
    optimizer_names = (
        "averaged_gradients",
        "bit16_groups",
        "has_overflow",
        "parallel_partitioned_bit16_groups",
        "single_partition_of_fp32_groups",
    )


class PartitionedBF16(WholeGradients, flat.PartitionedBF16):
    optimizer_names = (*flat.PartitionedBF16.optimizer_names, "fp32_groups_gradients_flat")

    def pieces(self, master: int) -> Pieces:
        own = self._parts(master)[self.optimizer.real_dp_process_group[master].rank()]
        return {f.offset: own[f.offset :] for f in self._fragments.values() if f.master == master}

    def heed(self, gradients: Gradients) -> None:
        """Each rank takes the norm of the whole gradient."""
        for master, ranks in enumerate(self.optimizer.real_dp_process_group):
            parts = self._parts(master)
            dist.all_gather(parts, parts[ranks.rank()].clone(), ranks)
            self.meter.count_inside(parts[0].nbytes * (len(parts) - 1))

    def _parts(self, master: int) -> list[torch.Tensor]:
        ranks = self.optimizer.real_dp_process_group[master]
        return list(self.optimizer.fp32_groups_gradients_flat[master].chunk(ranks.size()))


class Stage3(InsideNode, flat.Stage3):
    _GATHER_STREAM = "_DeepSpeedZeRoOffload__allgather_stream"
    optimizer_names = (
        "_post_step",
        "_reassign_or_swap_out_partitioned_parameters",
        "averaged_gradients",
        "fp16_groups",
        "fp32_partitioned_groups_flat",
        "has_overflow",
        "parameter_offload",
        "reduce_and_partition_stream",
        "sub_group_to_group_id",
    )

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)
        require(self.optimizer.parameter_offload, self._GATHER_STREAM)
        self.count_gathers()
        self._edits = Edits(self.engine, self.layout.inside[""], self.groups[1])
        self.installed.callback(self._edits.remove)
        if self.engine._config.zero_config.pipeline_loading_checkpoint:
            self._load_in_turns()
        if reduction.synchronizers[""].method.traits.own_weights:
            self._in_pass = False
            self.installed.callback(before_forward(self.engine, self._on_forward))
            self.installed.callback(intercept(GatheredParameters, "__enter__", self._on_gather))

    def is_gathered(self, member: Member) -> bool:
        return bool(getattr(member.model, "ds_persist", False))

    def after_step(self) -> None:
        self._in_pass = False

    def _on_forward(self) -> None:
        self._in_pass |= torch.is_grad_enabled()

    def _on_gather(self, stock: Callable[..., Any], context: Any) -> Any:
        """Between steps, a script gathers weights to look at them, to save them or to edit them."""
        made = self.reduction.synchronizers[""]
        asked = map(id, context.params if context.enabled else ())
        if (
            not self._in_pass
            and made.step.driver.is_stale
            and made.context.model_sizes().keys() & asked
        ):
            made.average_parameters()
        return stock(context)

    def _load_in_turns(self) -> None:
        """A host's ranks wait for one another, and ZeRO would call the next by its node's count."""
        places = gather(deepspeed.comm.get_local_rank())
        stock, following = self.optimizer.load_state_dict, dist.get_rank() + 1

        def load(state_dict_list: Any, *args: Any, load_serial: Any = None, **kwargs: Any) -> None:
            stock(state_dict_list, *args, **kwargs)
            if load_serial is not None and following < len(places) and places[following]:
                if state_dict_list:  # The turns are there to save this memory.
                    del state_dict_list[self.layout.inside[""].rank()]
                dist.send(load_serial, following)

        self.patch(self.optimizer, load_state_dict=load)

    def before_gathering(self, action: Callable[[], None]) -> AbstractContextManager[None]:
        stock = self.optimizer._post_step

        def post_step(*args: Any, **kwargs: Any) -> None:
            action()
            stock(*args, **kwargs)

        return replaced(self.optimizer, "_post_step", post_step)

    def publish(self) -> None:
        for master in range(len(self.masters())):
            self.optimizer._reassign_or_swap_out_partitioned_parameters(master)
        # ZeRO counts on the step being over by the next forward pass. The exchange takes longer.
        _hold_up(getattr(self.optimizer.parameter_offload, self._GATHER_STREAM))

    def hand_back(self) -> None:
        _hold_up(self.optimizer.reduce_and_partition_stream)  # It looks for an overflow.


def _hold_up(stream: Any) -> None:
    """Have one of ZeRO's streams wait for the current one. On the CPU it has none."""
    if stream is not None:
        stream.wait_stream(deepspeed.get_accelerator().current_stream())


def _cut(offset: int, size: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data.view(-1).narrow(0, offset, size)
