"""One rank of a job, as an adapter would drive it."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch

from benchmarks.launches.device import Device
from slimgrad.comm.transport import Pending, Transport
from slimgrad.drivers.driver import Engine
from slimgrad.layout.buckets import Parameter
from slimgrad.methods.registry import parse_spec
from slimgrad.synchronizer import Synchronizer

BUCKET = 1 << 22
_SHAPES = (1024, 1024), (1024,), (2048, 1024), (2048,), (1021, 1024)  # They fill a bucket.


class Wire:
    """A Transport for meta tensors. Each collective is one operation."""

    rank, sends_ragged_at_once = 0, True

    def __init__(self, device: Device, size: int) -> None:
        self._device, self.size = device, size

    def all_reduce(self, name: str, tensor: torch.Tensor) -> Pending[torch.Tensor]:
        return self._start("all_reduce", tensor, tensor)

    def all_gather(
        self, name: str, message: torch.Tensor, sizes: Sequence[int]
    ) -> Pending[torch.Tensor]:
        return self._start("all_gather", message, message.new_empty(sum(sizes)))

    def all_gather_ragged(self, name: str, message: torch.Tensor) -> Pending[list[torch.Tensor]]:
        self._device.queue("collective", "all_gather")  # The sizes.
        joined = self.all_gather(name, message, [len(message)] * self.size)
        return lambda: list(joined().view(self.size, len(message)))

    def all_to_all(
        self, name: str, messages: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[torch.Tensor]:
        return self._start("all_to_all", messages, messages.new_empty(sum(received)))

    def _start(self, kind: str, sent: torch.Tensor, result: torch.Tensor) -> Pending[torch.Tensor]:
        self._device.send(kind, sent, result)
        return lambda: result


class Rank:
    """Adam trains under `auto`, `drift` and `local_steps`, and SGD otherwise. `stage` is ZeRO's."""

    def __init__(
        self,
        spec: str,
        transport: Transport,
        buckets: int,
        stage: int = 0,
        device: str = "meta",
        shrink: int = 1,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        shapes = [(*rows, width // shrink) for *rows, width in _SHAPES * buckets]
        weights = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
        for each in weights:
            each.grad = torch.zeros_like(each)
        adaptive = spec.startswith(("auto", "drift", "local_steps"))
        self._optimizer = (
            torch.optim.AdamW(weights) if adaptive else torch.optim.SGD(weights, 0.1, momentum=0.9)
        )
        self._optimizer.step()  # For its state. Later steps are not the package's work.
        owners = _owners([each.numel() for each in weights], transport.size, stage)
        self.parameters = [Parameter(str(i), w, owned=owners[i]) for i, w in enumerate(weights)]
        self._outputs = {
            p.name: p.weights.new_empty(p.owned[0][1] - p.owned[0][0])
            for p in self.parameters
            if p.owned
        }
        engine = Engine(sharded=stage > 0)
        made = Synchronizer(
            parse_spec(spec), transport, self._optimizer, self.parameters, engine=engine
        )
        self._step, self.buckets, self._steps = made.step, len(made.context.buckets), 1

    def backward(self) -> None:
        self._step.before_forward()
        for p in reversed(self.parameters):
            self._step.submit(p.name, p.weights.grad, self._outputs.get(p.name))

    def update(self, on_optimizer: Callable[[], None] = lambda: None) -> None:
        """`on_optimizer` is called where the optimizer's own kernels would be queued."""
        self._step.finish()
        if not self._step.reduced:
            raise RuntimeError("the step was skipped, so its work cannot be counted")
        self._step.before_update()
        on_optimizer()
        self._step.after_update()
        self._step.before_zero_grad(self._optimizer)
        self._steps += 1  # Under a schedule, what depends on the rate differs in every step.
        self._optimizer.param_groups[0]["lr"] = 0.1 / math.sqrt(self._steps)

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.backward()
            self.update()


def _owners(sizes: list[int], ranks: int, stage: int) -> list[tuple[tuple[int, int], ...] | None]:
    """Stage 3 cuts each parameter evenly. Stages 1 and 2 cut all of them, joined."""
    if not stage:
        return [None] * len(sizes)
    owners = []
    for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        whole, before = (size, 0) if stage == 3 else (sum(sizes), start)
        cuts = (-(-whole // ranks) * rank - before for rank in range(ranks + 1))
        owners.append(tuple(pairwise(min(max(cut, 0), size) for cut in cuts)))
    return owners
