"""Rank 0 of 2 nodes of 8, training a Llama of real size under `auto` with AdamW."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from threading import Lock
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from benchmarks.launches.device import Device
from benchmarks.launches.rank import Wire
from slimgrad.comm.nodes import Nodes
from slimgrad.comm.streams import HomeStreams
from slimgrad.drivers.driver import Engine
from slimgrad.integrations import ddp, fsdp_layout
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.shards import ParameterShard
from slimgrad.methods.registry import parse_spec
from slimgrad.synchronizer import Synchronizer

NODES, NODE_SIZE = 2, 8
_SPEC = f"auto:ramp=0,node_size={NODE_SIZE}"
_DDP_BUCKETS = [1 << 20, 25 << 20]  # Its defaults, in bytes: for the first, and for the others.


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int
    words: int = 32000

    def shapes(self) -> dict[str, tuple[int, ...]]:
        layers, width, hidden, words = self
        layer = dict.fromkeys("qkvo", (width, width))
        layer |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        layer |= dict.fromkeys(("input_norm", "attention_norm"), (width,))
        inner = {f"{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
        return {"embedding": (words, width), **inner, "norm": (width,), "head": (words, width)}


class Job:
    """`prepare` does what is the engine's work before a step, and `step` does what is ours."""

    def __init__(self, device: Device, parameters: list[Parameter], engine: Engine) -> None:
        self._optimizer = optimizer = torch.optim.AdamW([p.held for p in parameters])
        for held in (p.held for p in parameters):
            moments = {key: torch.empty_like(held) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[held] = {"step": torch.ones(()), **moments}
        everyone = Wire(device, NODES * NODE_SIZE)
        self._made = Synchronizer(parse_spec(_SPEC), everyone, optimizer, parameters, None, engine)
        self._steps = 1

    def prepare(self) -> None:
        self._steps += 1
        self._optimizer.param_groups[0]["lr"] = 0.1 / math.sqrt(self._steps)

    def step(self) -> None:
        step = self._made.step
        step.before_forward()
        self._backward()
        if not step.reduced:
            raise RuntimeError("the step was skipped, so its work cannot be counted")
        step.before_update(self._optimizer)
        step.after_update(self._optimizer)
        step.before_zero_grad(self._optimizer)

    def _backward(self) -> None:
        raise NotImplementedError


class _Bucket(NamedTuple):
    """The calls of a `GradBucket`, which only DDP can make."""

    index: Callable[[], int]  # type: ignore[assignment]
    is_last: Callable[[], bool]
    buffer: Callable[[], torch.Tensor]
    parameters: Callable[[], list[torch.Tensor]]
    gradients: Callable[[], list[torch.Tensor]]


class UnderDDP(Job):
    """The adapter's own hooks get each gradient, and the buckets that DDP would form."""

    def __init__(self, device: Device, model: Llama, dtype: torch.dtype) -> None:
        names = {_weights(shape, dtype): name for name, shape in model.shapes().items()}
        engine = Engine(split=lambda _: _nodes(device))
        super().__init__(device, [Parameter(name, p) for p, name in names.items()], engine)
        arriving = [*names][::-1]
        places, _ = dist._compute_bucket_assignment_by_size(arriving, _DDP_BUCKETS)
        self._buckets = [
            _bucket(index, index == len(places) - 1, [arriving[i] for i in each])
            for index, each in enumerate(places)
        ]
        self._hook = hook = ddp.Hook.__new__(ddp.Hook)  # No DDP wraps meta tensors.
        wrapper = SimpleNamespace(_join_config=SimpleNamespace(enable=False))
        vars(hook).update(
            _synchronizer=self._made,
            _names=names,
            _ddp=lambda: wrapper,
            _may_skip=False,
            _home=HomeStreams([torch.device("meta")]),
            _scale=SimpleNamespace(see_gradient=lambda: None, value=1.0),
        )
        step = self._made.step
        self._on_gradient = partial(ddp._before_accumulating, lambda: step, hook._home, Lock())

    def _backward(self) -> None:
        for bucket in self._buckets:
            for parameter in bucket.parameters():
                self._on_gradient(parameter)
            self._hook._on_bucket(None, bucket)


class UnderFSDP(Job):
    """Parameters, gradients and moments are DTensors, which the adapter's own function cuts."""

    def __init__(self, device: Device, model: Llama, dtype: torch.dtype) -> None:
        ranks = torch.arange(NODES * NODE_SIZE).view(NODES, NODE_SIZE)
        mesh = DeviceMesh("cpu", ranks, _init_backend=False, _rank=0)
        self._shards = []
        for name, (rows, *rest) in model.shapes().items():
            local = _weights((rows // NODE_SIZE, *rest), dtype).data
            held = torch.nn.Parameter(DTensor.from_local(local, mesh, [Replicate(), Shard(0)]))
            self._shards.append(ParameterShard(name, held, 0, fsdp_layout._local, (rows, *rest), 0))
            held.grad = torch.empty_like(held)
        super().__init__(device, list(self._shards), Engine(nodes=_nodes(device)))

    def _backward(self) -> None:
        step = self._made.step
        for shard in reversed(self._shards):
            step.submit(shard.name, shard.cut(shard.held.grad))
        step.finish()


JOBS: dict[str, Callable[[Device, torch.dtype], Job]] = {
    "DDP, 1.36B": lambda device, dtype: UnderDDP(device, Llama(24, 2048, 5632), dtype),
    "FSDP2, 6.74B": lambda device, dtype: UnderFSDP(device, Llama(32, 4096, 11008), dtype),
}


@contextmanager
def futures_on_meta() -> Iterator[None]:
    """A Future takes no meta device. With none, it also records no event."""
    stock = torch.futures.Future
    with patch.object(torch.futures, "Future", lambda devices: stock()):
        yield


def _weights(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))


def _nodes(device: Device) -> Nodes:
    return Nodes(Wire(device, NODE_SIZE), Wire(device, NODES))


def _bucket(index: int, last: bool, parameters: list[Any]) -> _Bucket:
    sizes = [p.numel() for p in parameters]
    buffer = parameters[0].new_empty(sum(sizes))
    starts = accumulate(sizes, initial=0)
    layouts = [(p.shape, p.stride(), at) for p, at in zip(parameters, starts, strict=False)]

    def gradients() -> list[torch.Tensor]:
        return [buffer.as_strided(*layout) for layout in layouts]

    for p, gradient in zip(parameters, gradients(), strict=True):
        p.grad = gradient
    return _Bucket(lambda: index, lambda: last, lambda: buffer, lambda: parameters, gradients)
