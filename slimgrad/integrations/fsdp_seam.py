"""Every use of a private name of FSDP2. All changes are made in memory, to one model."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from slimgrad.errors import ConfigError
from slimgrad.layout.shards import ParameterShard
from slimgrad.patching import Undo, replace

_MESH = (
    'mesh = init_device_mesh("{device}", (nodes, ranks_a_node), mesh_dim_names=("replicate", '
    '"shard")), and pass mesh=mesh to each fully_shard'
)
_GROUP_NAMES = (
    "all_reduce_grads",
    "_all_gather_result",
    "_all_reduce_hook",
    "_all_reduce_hook_stream",
    "reduce_grads",
)


def is_sharded(model: object) -> bool:
    return hasattr(model, "_get_fsdp_state")


class Sharded:
    """A model under `fully_shard`, on a (replicate, shard) mesh."""

    def __init__(self, model: Any) -> None:
        model = getattr(model, "_orig_mod", model)  # As torch.compile wraps it.
        if not is_sharded(model):
            raise ConfigError(
                f"expected a model under fully_shard, got {type(model).__name__}. Call "
                "fully_shard on the whole model too. For DDP, use register_ddp_hook"
            )
        self.model = model
        self._states = list({m._get_fsdp_state(): 0 for m in model.modules() if is_sharded(m)})
        self._groups = [group for state in self._states for group in _groups_of(state)]
        if not self._groups:
            raise ConfigError("the model has no parameter under fully_shard")
        self._mesh, self.device = self._groups[0].mesh_info.mesh, self._groups[0].device
        for group in self._groups:
            self._check(group)

    def process_groups(self) -> tuple[Any, Any, Any]:
        """Return those of the whole mesh, of this rank's node, and of its peers in the others."""
        ranks = self._mesh.mesh.flatten().tolist()
        whole = len(ranks) == dist.get_world_size()
        everyone = dist.group.WORLD if whole else self._mesh._flatten().get_group()
        return everyone, self._mesh.get_group(1), self._mesh.get_group(0)

    def shards(self, groups: Mapping[torch.Tensor, int]) -> list[ParameterShard]:
        self.model.reshard()  # After a forward pass, the root shows its gathered parameters.
        managed = {p.sharded_param for group in self._groups for p in group.fsdp_params}
        shards = []
        for name, p in self.model.named_parameters():
            if p not in managed:  # As in FSDP itself, an ignored parameter is not reduced.
                continue
            if p.is_meta:
                raise ConfigError(f"'{name}' is on the meta device. Give the model weights first.")
            if p.device_mesh.ndim != 2:
                raise ConfigError(f"'{name}' is tensor-parallel, which slimgrad cannot compress.")
            dim = p.placements[1].dim
            shape = [p.shape[dim], *p.shape[:dim], *p.shape[dim + 1 :]]
            rows = -(-shape[0] // self._mesh.size(1)) * self._mesh.get_local_rank(1)
            start = min(rows, shape[0]) * (p.numel() // max(shape[0], 1))
            shards.append(
                ParameterShard(name, p, groups.get(p), partial(_local, dim), shape, start)
            )
        if not any(shard.group is not None for shard in shards):
            raise ConfigError(
                "the optimizer has none of the sharded parameters. Make it after fully_shard."
            )
        return shards

    def take_over(
        self,
        on_gather: Callable[[int], None],
        on_scatter: Callable[[int, bool], None],
        on_end: Callable[[bool], None],
        before_accumulating: Callable[[], None],
    ) -> Undo:
        """Stop the all-reduce between nodes, and report what FSDP does.

        The calls give the bytes gathered, the bytes of a reduced shard, and the end of backward.
        Their flag says that stock would have gone on to the all-reduce.
        """

        def wait_for_unshard(group: Any, stock: Callable[[], None]) -> None:
            if group._all_gather_result and group._all_gather_process_group.size() > 1:
                on_gather(group._all_gather_result.all_gather_output.nbytes)
            stock()

        def post_backward(group: Any, stock: Callable[..., None], *unused: Any) -> None:
            before_accumulating()
            # With no all-reduce, FSDP would free a reduced shard while the hook's stream reads it.
            with ExitStack() as during:
                stream = group.comm_ctx.reduce_scatter_stream
                during.callback(replace(group, "_all_reduce_hook_stream", stream))
                stock(*unused)

        def scattered(group: Any, reduced: torch.Tensor) -> None:
            if getattr(group, "gradient_divide_factor", None):  # Stock would then add the nodes up.
                reduced.mul_(self._mesh.size(0))
            on_scatter(reduced.nbytes, group.all_reduce_grads)

        def end_backward(state: Any, stock: Callable[[], None]) -> None:
            stock()
            if reducing := [group for group in self._groups if group.reduce_grads]:
                last = state._state_ctx.is_last_backward  # Otherwise its streams are still busy.
                on_end(last and any(group.all_reduce_grads for group in reducing))

        stack = ExitStack()
        for group in self._groups:
            inside_only = copy.copy(group.mesh_info)
            inside_only.replicate_process_group = None
            replaced = {
                "mesh_info": inside_only,
                "wait_for_unshard": partial(wait_for_unshard, group, group.wait_for_unshard),
                "post_backward": partial(post_backward, group, group.post_backward),
                "_all_reduce_hook": partial(scattered, group),
            }
            for name, value in replaced.items():
                stack.callback(replace(group, name, value))
        for state in self._states:
            ended = partial(end_backward, state, state._root_post_backward_final_callback)
            stack.callback(replace(state, "_root_post_backward_final_callback", ended))
        return stack.close

    def _check(self, group: Any) -> None:
        if missing := [name for name in _GROUP_NAMES if not hasattr(group, name)]:
            raise ConfigError(
                f"FSDP in torch {torch.__version__} has no {', '.join(missing)}. "
                "register_fsdp_hook is tested with torch 2.8 to 2.13. Install one of those."
            )
        mesh, advice = group.mesh_info.mesh, _MESH.format(device=self.device.type)
        if mesh.ndim != 2:
            raise ConfigError(
                f"the model is sharded on a {mesh.ndim}-D mesh, so its weights would cross the "
                f"slow link. Shard inside each node: write {advice}."
            )
        ranks = mesh.mesh.flatten().tolist()
        if ranks != sorted(ranks) or ranks != self._mesh.mesh.flatten().tolist():
            raise ConfigError(
                f"all modules need one mesh, whose rows are the nodes. Write {advice}."
            )
        if group._all_reduce_hook is not None:
            raise ConfigError(
                "the model has an all-reduce hook already. If it is slimgrad's, call its remove(). "
                "Otherwise leave out set_all_reduce_hook."
            )


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # As torch 2.8 has it.


def _local(dim: int, tensor: Any) -> torch.Tensor:
    """With the sharded dimension first, a shard is one range of the row-major order."""
    return tensor._local_tensor.data.movedim(dim, 0)
