"""DDP's options: refusing those that go around a hook, and bringing the others through it."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from slimgrad.comm.agreement import on_all_ranks
from slimgrad.comm.nodes import alone, group_of
from slimgrad.comm.transport import TorchTransport
from slimgrad.config.settings import Spec
from slimgrad.errors import ConfigError
from slimgrad.methods.dense import DenseSpec, HalfSpec
from slimgrad.patching import Undo, intercept_one, replaced

OnBucket = Callable[[None, dist.GradBucket], torch.futures.Future[torch.Tensor]]

_STEP_AFTERWARDS = (
    "steps each bucket during backward, before slimgrad has the whole gradient. "
    "Leave it out, and call optimizer.step() after backward()"
)


def check_options(ddp: DistributedDataParallel, spec: Spec) -> None:
    """Raise ConfigError on every rank if the wrapper cannot take the hook. All ranks call it."""

    def check() -> None:
        if obstacle := _obstacle(ddp, spec):
            raise ConfigError(obstacle)

    if (transport := TorchTransport(ddp.process_group)).size > 1:  # One rank stays stock.
        on_all_ranks(transport, ddp.device, check)


def reduced_parameters(ddp: DistributedDataParallel) -> set[torch.Tensor]:
    """Return those whose gradients the hook will get.

    The ignored names do not tell: DDP reduces a top-level or tied parameter in spite of them.
    """
    own = [] if ddp._delay_all_reduce_all_params else ddp._build_params_for_reducer()[0]
    return {*own, *(p for p in ddp._delay_all_reduce_params if p.requires_grad)}


class Registration:
    """Until `remove`, every gradient that DDP would reduce goes to `on_bucket`, in each step."""

    def __init__(self, ddp: DistributedDataParallel, on_bucket: OnBucket) -> None:
        self._ddp: Callable[[], Any] = weakref.ref(ddp)
        self._on_bucket, self._factor = on_bucket, 1.0
        self._settings = _settings_to_replace(ddp)  # After the swap, DDP's own.
        if self._settings:
            self._swap_settings(ddp)
        ddp.register_comm_hook(None, self._deliver)
        # DDP lists its hooks only for its own tools, and could not be copied with this one there.
        ddp._comm_hooks.pop()
        self._unwatch = intercept_one(ddp, "_update_process_group", self._regroup)

    def remove(self) -> None:
        self._unwatch()
        if (ddp := self._ddp()) is not None:
            self._swap_settings(ddp)

    def _swap_settings(self, ddp: Any) -> None:
        """A reducer's settings and its hook are final, so DDP gets a new one, as when unpickled."""
        for name, value in self._settings.items():
            self._settings[name] = getattr(ddp, name)
            setattr(ddp, name, value)
        for p in ddp._delay_all_reduce_params:
            p.grad = None  # Only then does DDP point it at the buffer that it sends.
        ddp._remove_autograd_hooks()
        parameters, sparse = ddp._build_params_for_reducer()
        names, static = ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph
        for p in _hidden(ddp):
            names[len(parameters)] = "a tensor-parallel parameter"
            parameters.append(p)
            sparse.append(False)
        ddp._ddp_init_helper(parameters, sparse, names, static)
        ddp._has_rebuilt_buckets = ddp.static_graph = False
        if static:
            ddp._set_static_graph()

    def _deliver(self, _: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if bucket.index() == 0:
            self._factor = _join_factor(self._ddp())
        if self._factor != 1:
            bucket.buffer().mul_(self._factor)
        return self._on_bucket(None, bucket)

    def _regroup(self, stock: Callable[..., None], new_process_group: Any) -> None:
        if _ranks(new_process_group) != _ranks(self._ddp().process_group):
            raise ConfigError(
                "_update_process_group cannot change the ranks under slimgrad's hook. Call the "
                "hook's remove() first, and register a new one afterwards."
            )
        stock(new_process_group)


def keep_inside(ddp: Any, node_size: int) -> Undo:
    """Have DDP look for unused parameters, and broadcast buffers, only within each node.

    Its own attribute stays, since with another group it could not be copied or pickled.
    """
    if not (ddp.find_unused_parameters or (ddp.broadcast_buffers and ddp.modules_buffers)):
        return lambda: None
    stack, owner = ExitStack(), weakref.ref(ddp)
    ranks = _ranks(ddp.process_group)[ddp.process_group.rank() // node_size * node_size :]
    node = group_of(ranks[:node_size]) if node_size > 1 else stack.enter_context(alone())

    def broadcast(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with replaced(owner(), "process_group", node):
            stock(*args, **kwargs)

    ddp.reducer._update_process_group(node)  # `Registration.remove` makes another reducer.
    stack.callback(intercept_one(ddp, "_distributed_broadcast_coalesced", broadcast))
    return stack.close


def _obstacle(ddp: Any, spec: Spec) -> str | None:
    if ddp._use_python_reducer:
        return (
            'torch._dynamo.config.optimize_ddp="python_reducer" has no buckets for slimgrad\'s '
            "hook. Leave it at its default when you wrap the model, and compiled autograd off."
        )
    if ddp._delay_all_reduce_all_params:
        return (
            "delay_all_reduce_named_params holds every trained parameter, so DDP has no reducer "
            "for slimgrad's hook. Leave it out."
        )
    if ddp.mixed_precision is not None:
        return (
            "DDP's mixed_precision needs the one communication hook for itself. "
            "Leave it out, and use torch.autocast."
        )
    if any(hasattr(p, "_in_backward_optimizers") for p in reduced_parameters(ddp)):
        return f"_apply_optimizer_in_backward {_STEP_AFTERWARDS}."
    hook = ddp._get_ddp_logging_data().get("comm_hook", "")
    if "hook_then_optimizer" in hook:
        return f"_register_fused_optim {_STEP_AFTERWARDS}."
    if hook == Registration._deliver.__qualname__:
        return "DDP takes one communication hook, and has slimgrad's. Call that one's remove()."
    if hook:
        call = "register_comm_hook" if ddp._comm_hooks else "_register_builtin_comm_hook"
        return f"DDP takes one communication hook, and {call} has given it {hook}. Leave that out."
    if _hidden(ddp):
        return (
            "DDP reduces parameters that the model no longer lists, as after a forward pass under "
            "a device_mesh with tensor parallelism. Register the hook right after wrapping."
        )
    if _has_copies(ddp) and not isinstance(spec, DenseSpec | HalfSpec):
        return (
            "the model is under tensor parallelism, and DDP would compress each rank's copy of "
            "its unsplit parameters apart, so that the copies drift. In DDP's place, call "
            "fully_shard or replicate_with_fsdp.replicate on the mesh's data dimension."
        )
    return None


def _has_copies(ddp: Any) -> bool:
    """DDP keeps the layout of each DTensor beside its local tensor."""
    layouts = [getattr(p, "_st_info", None) for p in reduced_parameters(ddp)]
    is_split = any(layout and layout.mesh.size() > 1 for layout in layouts)
    return is_split and not all(each and each.num_shards == each.mesh.size() for each in layouts)


def _hidden(ddp: Any) -> list[torch.Tensor]:
    """With tensor parallelism, the first forward pass takes the local shards off the model."""
    listed = set(ddp.module.parameters())
    return [p for p in ddp._module_parameters if p.requires_grad and p not in listed]


def _settings_to_replace(ddp: Any) -> dict[str, object]:
    settings: dict[str, object] = {}
    if ddp.skip_all_reduce_unused_params:
        # The hook would miss whole buckets, and with the first or the last, a step's bounds.
        settings["skip_all_reduce_unused_params"] = False
    if delayed := set(ddp._delay_all_reduce_params):
        # Outside the hook they would stay dense, and part when ranks clip their local gradients.
        names = (n for n, p in ddp.module.named_parameters(remove_duplicate=False) if p in delayed)
        settings["parameters_to_ignore"] = ddp.parameters_to_ignore.difference(names)
        # DDP keeps no handle of the hook that sends them, so that is left nothing to send.
        settings["_delay_all_reduce_params"] = []
        settings["_delay_grad_buffer"] = ddp._delay_grad_buffer.new_zeros(0)
    return settings


def _join_factor(ddp: Any) -> float:
    """Turn a mean over all ranks into one over those that have not joined, if join() asks so."""
    if not ddp._join_config.enable or ddp._divide_by_initial_world_size:
        return 1.0
    in_backward = torch._C._current_graph_task_id() != -1  # A joined rank is not.
    active = torch.tensor([float(in_backward)], device=ddp.device)
    dist.all_reduce(active, group=ddp.process_group)
    return ddp.process_group.size() / active.item()


def _ranks(group: Any) -> list[int]:
    """A rank outside a group has only a placeholder for it."""
    return dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else []
