"""The backends for a ZeRO that partitions and reduces inside one node.

Its backward pass is stock. In the step, the method runs on each rank's fragments of the master
copies, and ZeRO then gathers the result inside the node.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from ds_plugins.config import Options
from ds_plugins.reduction import Member, Reduction
from ds_plugins.seams import flat
from ds_plugins.seams.backend import Backend, Fragment, replaced, require
from ds_plugins.seams.edits import Edits
from slimgrad.comm.background import reaching
from slimgrad.comm.nodes import Nodes, job_groups
from slimgrad.diagnostics.meter import Meter
from slimgrad.kernels.norms import joint_norm
from slimgrad.layout.shards import ParameterShard

Pieces = Mapping[int, torch.Tensor]  # Of a master copy's gradient, by offset.


class InsideNode(Backend):
    nodes: Nodes

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.groups, memory = job_groups(engine.seq_dp_world_size), self.masters()[0].device
        self.nodes = Nodes(*(reaching(group, engine.device, memory) for group in self.groups))
        self._fragments = self.fragments()

    def members(self) -> list[Member]:
        members, masters, groups = [], self.masters(), self.master_groups()
        for name, p in self.engine.module.named_parameters():
            if (own := self._fragments.get(p)) is not None:
                cut, shape = functools.partial(_cut, own), getattr(p, "ds_shape", p.shape)
                shard = ParameterShard(
                    name, masters[own.master], groups[own.master], cut, shape, own.start
                )
                members.append(Member(p, shard, "", self.ranks))
        return members

    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        self.reduction, self.meter = reduction, meter

    def forget(self) -> None:
        """No gradients are held."""

    def around_step(self, step: Callable[[Callable[[], None]], None]) -> None:
        """Around the optimizer's own, since nodes would part if a script called that directly."""
        o, stock = self.optimizer, self.optimizer.step

        def own_step(*args: Any, **kwargs: Any) -> None:
            with replaced(o, "step", stock):
                step(lambda: o.step(*args, **kwargs))

        self.patch(o, step=own_step)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        step = self.reduction.synchronizers[""].step
        on_weights = not step.rewrites_gradients
        self.count_gather(self.gradient_passes * self.gradient_bytes)
        self._reduce()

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
        self.meter.count_inside(size - size // self.nodes.inside.size)
        self.meter.count_stock(self.ring_pass(size))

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

    def heed(self, gradients: Mapping[Member, torch.Tensor]) -> None:
        """The gradients have changed since backward."""
        if self.is_offloaded:  # Then it clips by the norms that it took on the way to the CPU.
            o = self.optimizer
            for member, gradient in gradients.items():
                o.norm_for_param_grads[o.get_param_id(member.model)] = joint_norm([gradient])

    def hand_back(self) -> None:
        """ZeRO's step is about to read the gradients."""

    def before_gathering(self, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Act once every master copy is updated."""

        def share() -> bool:
            action()
            self.count_gather(sum(part.nbytes for g in self.partitions() for part in g.shared))
            return False

        return self.sharing_weights(share)

    def publish(self) -> None:
        """Copy the masters to this rank's part of the model again."""
        for group in self.partitions():
            group.shared[self.nodes.inside.rank].data.copy_(group.master.data)

    @torch.no_grad()
    def _reduce(self) -> None:
        masters, reduction = self.masters(), self.reduction
        if self.is_offloaded:
            deepspeed.get_accelerator().synchronize()  # Copies to the CPU may be under way.
        pieces = functools.cache(self.pieces)

        def gradient(own: Fragment) -> torch.Tensor:
            master: Any = masters[own.master]
            if not own.size:
                return master.new_empty(0)
            if self.is_offloaded:
                return _cut(own, master.grad)
            return pieces(own.master)[own.offset][: own.size]

        reduction.refresh()
        gradients = {m: gradient(self._fragments[m.model]) for m in reduction.trained}
        reduction.reduce(gradients, self.loss_scale)
        self.heed(gradients)
        self.hand_back()


class Stage1And2(InsideNode, flat.Stage1And2):
    optimizer_names = (
        "averaged_gradients",
        "bit16_groups",
        "has_overflow",
        "parallel_partitioned_bit16_groups",
        "single_partition_of_fp32_groups",
    )


class PartitionedBF16(InsideNode, flat.PartitionedBF16):
    def attach(self, reduction: Reduction, options: Options, meter: Meter) -> None:
        super().attach(reduction, options, meter)
        require(self.engine, "allreduce_no_retain")
        require(self.optimizer, "fp32_groups_gradients_flat", "get_grads_for_reduction")

        def reduce(*_: Any, elements_per_buffer: int = 500_000_000, **__: Any) -> None:
            gradients = self.optimizer.get_grads_for_reduction()[0]
            self.engine.allreduce_no_retain(gradients, self.groups[0], elements_per_buffer)

        self.patch(self.engine, buffered_allreduce_fallback=reduce)

    def pieces(self, master: int) -> Pieces:
        own = self._parts(master)[self.nodes.inside.rank]
        return {f.offset: own[f.offset :] for f in self._fragments.values() if f.master == master}

    def heed(self, gradients: Mapping[Member, torch.Tensor]) -> None:
        """Each rank takes the norm of the whole gradient."""
        for parts in map(self._parts, range(len(self.masters()))):
            dist.all_gather(parts, parts[self.nodes.inside.rank].clone(), self.groups[0])
            self.meter.count_inside(parts[0].nbytes * (len(parts) - 1))

    def _parts(self, master: int) -> list[torch.Tensor]:
        return list(self.optimizer.fp32_groups_gradients_flat[master].chunk(self.nodes.inside.size))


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
        self._edits = Edits(self.engine, self.groups)
        self.installed.callback(self._edits.remove)
        if self.engine._config.zero_config.pipeline_loading_checkpoint:
            self._load_in_turns()

    def _load_in_turns(self) -> None:
        """A host's ranks wait for one another, and ZeRO would call the next by its node's count."""
        places: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(places, deepspeed.comm.get_local_rank())
        stock, following = self.optimizer.load_state_dict, dist.get_rank() + 1

        def load(state_dict_list: Any, *args: Any, load_serial: Any = None, **kwargs: Any) -> None:
            stock(state_dict_list, *args, **kwargs)
            if load_serial is not None and following < len(places) and places[following]:
                if state_dict_list:  # The turns are there to save this memory.
                    del state_dict_list[self.nodes.inside.rank]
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


def _cut(fragment: Fragment, flat: torch.Tensor) -> torch.Tensor:
    return flat.data.narrow(0, fragment.offset, fragment.size)
