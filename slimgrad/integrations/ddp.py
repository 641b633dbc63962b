"""The DistributedDataParallel hook."""

import weakref
from collections.abc import Callable
from functools import partial
from itertools import compress
from threading import Lock
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from slimgrad.comm.agreement import agree
from slimgrad.comm.background import beside
from slimgrad.comm.nodes import Hosts, apart, launched_host, split_job
from slimgrad.comm.side_channel import over_store
from slimgrad.comm.streams import HomeStreams
from slimgrad.comm.transport import TorchTransport
from slimgrad.config.parsing import SpecLike
from slimgrad.config.settings import Spec
from slimgrad.drivers.driver import Engine
from slimgrad.drivers.step import Step
from slimgrad.errors import ConfigError
from slimgrad.integrations.ddp_options import (
    Registration,
    check_options,
    keep_inside,
    reduced_parameters,
)
from slimgrad.integrations.fsdp_seam import is_sharded
from slimgrad.integrations.handle import Handle
from slimgrad.integrations.loss_scale import LossScale
from slimgrad.kernels.operands import ceil_div
from slimgrad.layout.buckets import Parameter
from slimgrad.methods.registry import parse_spec
from slimgrad.optimizer.ensemble import Optimizers, OptimizersLike
from slimgrad.patching import before_forward
from slimgrad.synchronizer import Synchronizer


def register_ddp_hook(
    ddp_model: DistributedDataParallel, optimizer: OptimizersLike, spec: SpecLike
) -> "Hook":
    """Compress a DDP model's gradients. Call it on every rank, before the first forward pass.

    `optimizer` may be a list. One that is made later is followed from its first step on.

    Raises:
        ConfigError: for a bad spec, or one that cannot work with this optimizer.
    """
    if is_sharded(ddp_model):
        raise ConfigError("this model is under fully_shard. Call slimgrad.register_fsdp_hook")
    if not isinstance(ddp_model, DistributedDataParallel):
        raise ConfigError(
            f"expected a DistributedDataParallel model, got {type(ddp_model).__name__}. "
            "Wrap the model first, and call this before torch.compile"
        )
    optimizers = Optimizers(optimizer, "Call register_ddp_hook(ddp_model, optimizer, spec)")
    return Handle.maker(partial(Hook, ddp_model, optimizers), ddp_model, parse_spec(spec))


class _Delivery(NamedTuple):
    """One of DDP's buckets, waiting for the end of the step."""

    future: torch.futures.Future[torch.Tensor]
    buffer: torch.Tensor
    gradients: dict[torch.Tensor, torch.Tensor]


class Hook(Handle):
    """DDP's buckets only deliver gradients. State and messages follow slimgrad's own."""

    def __init__(self, ddp: DistributedDataParallel, optimizers: Optimizers, spec: Spec) -> None:
        super().__init__()
        self._names: dict[torch.Tensor, str] = {p: n for n, p in ddp.module.named_parameters()}
        parameters = [Parameter(name, p) for p, name in self._names.items()]
        # As in DDP itself, parameters that are unfrozen later are not reduced.
        reduced = reduced_parameters(ddp)
        trained = {p: name for p, name in self._names.items() if p in reduced}
        transport, device = TorchTransport(apart(ddp.process_group)), next(iter(trained)).device
        agree(transport, [f"spec {spec}"], False, device)
        background = partial(beside, ddp.process_group, device)
        engine = Engine(
            background,
            over_store(transport, device),
            [(dist, "destroy_process_group")],
            # Its first bucket is small, so that it leaves early.
            stock_buckets=1 + ceil_div(sum(p.nbytes for p in trained), ddp.bucket_bytes_cap or 1),
            hosts=Hosts.gather(transport, launched_host(), device),
            # Only all ranks of a job together can safely form new groups.
            split=split_job if transport.size == dist.get_world_size() else None,
        )
        self._synchronizer = Synchronizer(
            spec, transport, optimizers, parameters, list(trained.values()), engine
        )
        if self._synchronizer.is_alone():
            return
        check_options(ddp, spec)
        self._may_skip = ddp.find_unused_parameters or ddp.static_graph
        self._ddp: Callable[[], Any] = weakref.ref(ddp)
        self._views = ddp.gradient_as_bucket_view
        self._deliveries: list[_Delivery] = []
        self._home = HomeStreams(p.device for p in trained)
        self._installed.callback(Registration(ddp, self._on_bucket).remove)
        if self._synchronizer.step.driver.keeps_own_time:
            self._installed.callback(keep_inside(ddp, self._synchronizer.method.spec.node_size))
        self._scale = LossScale(self._synchronizer.optimizers)
        self._installed.callback(self._scale.remove)
        step = self._synchronizer.step
        self._installed.callback(before_forward(ddp, partial(_on_forward, self._ddp, step)))
        on_backward = partial(_before_accumulating, weakref.ref(step), self._home, Lock())
        for p in filter(lambda p: p.requires_grad, trained):  # DDP keeps these nodes alive.
            self._installed.callback(get_gradient_edge(p).node.register_prehook(on_backward).remove)
        self._synchronizer.attach()

    def _on_bucket(self, _: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        with self._home.entered():
            return self._take(bucket)

    def _take(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if bucket.index() == 0:
            self._begin()
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if buffer.is_sparse:
            gradients = {parameters[0]: buffer.to_dense()}
        else:
            pairs = zip(parameters, bucket.gradients(), strict=True)
            gradients = {p: _laid_out_like(p, gradient) for p, gradient in pairs}
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(
            devices=None if buffer.is_cpu else [buffer.device]
        )
        self._deliveries.append(_Delivery(future, buffer, gradients))
        step = self._attached().step
        for p, gradient in gradients.items():
            step.submit(self._names[p], gradient)
        if not buffer.is_sparse:
            step.start_inside(buffer, [self._names[p] for p in parameters])
        if bucket.is_last():
            self._finish()
        return future

    def _begin(self) -> None:
        step = self._attached().step
        step.abandon()
        if self._ddp()._join_config.enable:
            step.count_every_reduction()
            self._attached().require_common_gradients(
                "with join(), ranks need not have equal numbers of batches"
            )
        self._deliveries = []
        self._scale.see_gradient()
        step.scale_by(self._scale.value)

    def _finish(self) -> None:
        self._attached().step.finish()
        deliveries, self._deliveries = self._deliveries, []
        if self._may_skip:
            dense = (each.gradients for each in deliveries if not each.buffer.is_sparse)
            _hand_over({p: g for gradients in dense for p, g in gradients.items()}, self._views)
        for future, buffer, gradients in deliveries:
            if buffer.is_sparse:
                (gradient,) = gradients.values()
                buffer = gradient.to_sparse(buffer.sparse_dim())
            future.set_result(buffer)


def _on_forward(wrapper: Callable[[], Any], step: Step) -> None:
    ddp = wrapper()
    settled = ddp._has_rebuilt_buckets or ddp.find_unused_parameters
    rebuilds = torch.is_grad_enabled() and not settled
    step.before_forward(communicates=rebuilds or ddp.will_sync_module_buffers())


def _before_accumulating(
    step: Callable[[], Step | None], home: HomeStreams, lock: Lock, _: object
) -> None:
    with lock:  # Autograd has a thread for each device, and all must wait for the first.
        if (alive := step()) and alive.is_scaled:
            with home.entered():
                alive.before_accumulating()


def _laid_out_like(weights: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """DDP stores a gradient in its parameter's memory order, but shows it as row-major."""
    if weights.is_contiguous():
        return gradient
    order = sorted(range(weights.dim()), key=weights.stride().__getitem__, reverse=True)
    dense = weights.permute(order).is_contiguous()
    return gradient.as_strided(weights.shape, weights.stride()) if dense else gradient


def _hand_over(gradients: dict[torch.Tensor, torch.Tensor], view: bool) -> None:
    """DDP drops the result for a parameter that no rank used, though a residual may have come."""
    for p, gradient in gradients.items():
        if p.grad is not None:
            p.grad.copy_(gradient)
    # A frozen one must not get it. The host waits once for all the others.
    if unused := [p for p in gradients if p.grad is None and p.requires_grad]:
        found = torch.stack([gradients[p].any().to(unused[0].device) for p in unused])
        for p in compress(unused, found.tolist()):
            p.grad = gradients[p] if view else gradients[p].clone()
