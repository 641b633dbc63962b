"""The private names of FSDP2 on a model that is sharded. All changes are made to that one model."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from slimgrad.errors import ConfigError
from slimgrad.integrations.fsdp_layout import Placed
from slimgrad.patching import Undo, replace

_GROUP_NAMES = (
    "all_reduce_grads",
    "_all_gather_result",
    "_all_reduce_hook",
    "_all_reduce_hook_stream",
    "_reset_sharded_params",
    "gradient_divide_factor",
    "reduce_grads",
)


class Listener(Protocol):
    """`onward` says that stock would go on to the all-reduce."""

    def on_gather(self, sent: int) -> None: ...
    def on_scatter(self, size: int, shards: int, onward: bool) -> None: ...
    def before_pass(self) -> None: ...
    def before_accumulating(self) -> None: ...
    def after_backward(self, onward: bool) -> None: ...


def is_sharded(model: object) -> bool:
    return hasattr(model, "_get_fsdp_state")


def outermost_sharded(model: torch.nn.Module) -> list[torch.nn.Module]:
    if is_sharded(model):
        return [model]
    return list({found: None for child in model.children() for found in outermost_sharded(child)})


def reshard(model: Any) -> None:
    """Have the modules and FSDP show the same parameters.

    After a forward pass, modules may still show the gathered ones. Before the first, FSDP has yet
    to look for those that a loader has put in the place of its own.
    """
    for module in filter(is_sharded, model.modules()):
        module.reshard()
    for group in groups_in(model):
        for p in () if group._reset_sharded_params else group.fsdp_params:
            p.reset_sharded_param()


def groups_in(model: Any) -> list[Any]:
    return [group for state in _states_in(model) for group in _groups_of(state)]


def is_replicated(group: Any) -> bool:
    return group.mesh_info.replicate_mesh_dim is not None


def grid_of(mesh_info: Any) -> torch.Tensor:
    """Return its ranks, with a row for each replica."""
    ranks = mesh_info.mesh.mesh
    return ranks.reshape(-1, 1 if mesh_info.shard_mesh_dim is None else ranks.size(-1))


class Sharded:
    """A model under `fully_shard`, on meshes that have a replicate dimension."""

    def __init__(self, model: Any) -> None:
        model = getattr(model, "_orig_mod", model)  # As torch.compile wraps it.
        if not is_sharded(model):
            raise ConfigError(
                f"expected a model under fully_shard, got {type(model).__name__}. Call "
                "fully_shard on the whole model too. For DDP, use register_ddp_hook"
            )
        self.model, self._groups = model, groups_in(model)
        if not self._groups:
            raise ConfigError("the model has no parameter under fully_shard")
        self.device = self._groups[0].device
        for group in self._groups:
            self._check(group)

    def parameters(self) -> list[Placed]:
        reshard(self.model)
        managed = {p.sharded_param: p for group in self._groups for p in group.fsdp_params}
        ranks_of = cache(lambda mesh: frozenset(mesh.mesh.flatten().tolist()))
        found = []
        for name, tensor in self.model.named_parameters():
            if (p := managed.get(tensor)) is None:  # As in FSDP, an ignored one is not reduced.
                continue
            if tensor.is_meta:
                raise ConfigError(f"'{name}' is on the meta device. Give the model weights first.")
            grid = grid_of(p.mesh_info)
            row, column = (grid == dist.get_rank()).nonzero()[0]
            where = ranks_of(tensor.device_mesh), grid[:, column].tolist(), grid[row].tolist()
            found.append(
                Placed(name, tensor, *where, p.fsdp_placement.dim, p._orig_size, _splits(p))
            )
        return found

    def process_groups(self) -> dict[tuple[int, ...], dist.ProcessGroup]:
        """Return FSDP's own, by their ranks."""
        meshes = {group.mesh_info.mesh: None for group in self._groups}
        groups = (group for mesh in meshes for group in mesh.get_all_groups() if group.size() > 1)
        return {tuple(dist.get_process_group_ranks(group)): group for group in groups}

    def take_over(self, listener: Listener, replicas_inside: dist.ProcessGroup | None) -> Undo:
        """Keep the all-reduce to the replicas inside this node, and report what FSDP does."""

        def wait_for_unshard(group: Any, stock: Callable[[], None]) -> None:
            if (gathered := group._all_gather_result) and group.mesh_info.shard_mesh_dim:
                size = gathered.all_gather_output.nbytes
                listener.on_gather(size - size // group._all_gather_process_group.size())
            stock()

        def post_backward(group: Any, stock: Callable[..., None], *unused: Any) -> None:
            listener.before_accumulating()
            # With no all-reduce, FSDP would free a reduced shard while the hook's stream reads it.
            with ExitStack() as during:
                stream = group.comm_ctx.reduce_scatter_stream
                during.callback(replace(group, "_all_reduce_hook_stream", stream))
                # FSDP takes the mean instead. It misapplies a factor where a node has one shard.
                factors[group] = group.gradient_divide_factor
                during.callback(replace(group, "gradient_divide_factor", None))
                stock(*unused)

        def scattered(group: Any, grid: torch.Size, reduced: torch.Tensor) -> None:
            if factor := factors[group]:
                reduced.mul_(grid.numel() / factor)
            listener.on_scatter(reduced.nbytes, grid[1], group.all_reduce_grads)

        def end_backward(state: Any, stock: Callable[[], None]) -> None:
            stock()
            if reducing := [group for group in self._groups if group.reduce_grads]:
                last = state._state_ctx.is_last_backward  # Otherwise its streams are still busy.
                listener.after_backward(last and any(group.all_reduce_grads for group in reducing))

        def begin_pass(state: Any, stock: Callable[..., Any], *args: Any) -> Any:
            if state._state_ctx.iter_forward_root is None:  # Also in a method such as generate.
                listener.before_pass()
            return stock(*args)

        stack = ExitStack()
        factors: dict[Any, float | None] = {}
        for group in self._groups:
            inside_only = copy.copy(group.mesh_info)
            inside_only.replicate_process_group = replicas_inside
            replaced = {
                "mesh_info": inside_only,
                "wait_for_unshard": partial(wait_for_unshard, group, group.wait_for_unshard),
                "post_backward": partial(post_backward, group, group.post_backward),
                "_all_reduce_hook": partial(scattered, group, grid_of(inside_only).shape),
            }
            for name, value in replaced.items():
                stack.callback(replace(group, name, value))
        for state in _states_in(self.model):
            ended = partial(end_backward, state, state._root_post_backward_final_callback)
            stack.callback(replace(state, "_root_post_backward_final_callback", ended))
            begun = partial(begin_pass, state, state._root_pre_forward)
            stack.callback(replace(state, "_root_pre_forward", begun))
        return stack.close

    def _check(self, group: Any) -> None:
        if missing := [name for name in _GROUP_NAMES if not hasattr(group, name)]:
            raise ConfigError(
                f"FSDP in torch {torch.__version__} has no {', '.join(missing)}. "
                "register_fsdp_hook is tested with torch 2.8 to 2.13. Install one of those."
            )
        if not any(map(is_replicated, self._groups)):
            raise ConfigError(
                "the model is sharded on a 1-D mesh, so its weights would cross the slow link. "
                f'Shard inside each node: write mesh = init_device_mesh("{self.device.type}", '
                '(nodes, ranks_a_node), mesh_dim_names=("replicate", "shard")), and pass mesh=mesh '
                "to each fully_shard. Or launch with -m slimgrad --compression auto, which does so."
            )
        if not is_replicated(group):
            raise ConfigError(
                f"ranks {grid_of(group.mesh_info)[0].tolist()} alone hold the parameters of "
                f"{type(group.modules[0]).__name__}, while other nodes have replicas of the rest. "
                "Keep expert parallelism inside a host, and give every mesh a replicate dimension."
            )
        if group._all_reduce_hook is not None:
            raise ConfigError(
                "the model has an all-reduce hook already. If it is slimgrad's, call its remove(). "
                "Otherwise leave out set_all_reduce_hook."
            )


def _states_in(model: Any) -> list[Any]:
    return list({m._get_fsdp_state(): None for m in model.modules() if is_sharded(m)})


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # As torch 2.8 has it.


def _splits(p: Any) -> list[tuple[int | None, int, int]]:
    """Say how the parameter was split before FSDP got it."""
    if not p.is_dtensor:
        return []
    spec = getattr(p, "_unsharded_dtensor_spec", None) or p._tp_spec  # As older releases have it.
    dims = zip(spec.placements, spec.mesh.shape, spec.mesh.get_coordinate(), strict=True)
    return [(getattr(how, "dim", None), n, at) for how, n, at in dims if not how.is_replicate()]
