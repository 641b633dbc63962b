"""Timing one rank of a synchronizer, with the network taken out."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch

from slimgrad.comm.transport import Pending, Transport
from slimgrad.config.parsing import SpecLike
from slimgrad.layout.buckets import Parameter, shard_cuts
from slimgrad.methods.adam_residual import AdamResidual
from slimgrad.methods.blockwise import Blockwise
from slimgrad.methods.method import UpdateMethod
from slimgrad.methods.registry import parse_spec
from slimgrad.methods.sgd_residual import SGDResidual
from slimgrad.plan.optimizers import OPTIMIZERS
from slimgrad.synchronizer import Synchronizer

TIMED = 1 << 24  # Entries. Beyond the caches, time is in proportion to them.


class Echo:
    """A Transport whose other ranks send what this one sent, in earlier steps where it can."""

    rank, sends_ragged_at_once = 0, True

    def __init__(self, size: int) -> None:
        self.size = size
        self.served = False  # Whether a method has used the sharded server.
        self.memory = size  # Of how many steps the messages are mixed.
        self._sent: dict[str, deque[torch.Tensor]] = defaultdict(lambda: deque(maxlen=self.memory))
        self._to_others: dict[str, torch.Tensor] = {}

    def all_reduce(self, name: str, tensor: torch.Tensor) -> Pending[torch.Tensor]:
        # Only the summary's values matter, and a larger product would count as the method's work.
        return lambda: tensor.mul_(self.size) if name == "summary" else tensor

    def all_gather(
        self, name: str, message: torch.Tensor, sizes: Sequence[int]
    ) -> Pending[torch.Tensor]:
        if name.endswith(".down"):
            return lambda: torch.cat([message, self._to_others[name.replace("down", "up")]])
        if name.endswith(".share"):
            return lambda: torch.cat(self._recent(f"{name}.{len(message)}", message))
        return lambda: message.repeat(self.size)

    def all_gather_ragged(self, name: str, message: torch.Tensor) -> Pending[list[torch.Tensor]]:
        if name.endswith(".share"):
            return lambda: self._recent(name, message)
        return lambda: [message] * self.size

    def all_to_all(
        self, name: str, messages: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[torch.Tensor]:
        self.served, self._to_others[name] = True, messages[sent[0] :]
        return lambda: torch.cat(self._recent(f"{name}.{sent[0]}", messages[: sent[0]]))

    def _recent(self, name: str, message: torch.Tensor) -> list[torch.Tensor]:
        self._sent[name].appendleft(message)
        return (list(self._sent[name]) * self.size)[: self.size]


class Rank:
    """A synchronizer over tensors of the given shapes, whose gradients are ranges of `gradient`.

    Its optimizer never steps, but holds the state that a method may work in.
    With `owners`, each rank needs only its slice of each result, as under ZeRO.
    """

    def __init__(
        self,
        spec: SpecLike,
        transport: Transport,
        shapes: Sequence[int | Sequence[int]],
        device: str = "cpu",
        optimizer: str = "sgd",
        owners: bool = False,
    ) -> None:
        sizes = [int(np.prod(shape)) for shape in shapes]

        def cut(flat: torch.Tensor) -> list[torch.Tensor]:
            return [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]

        self.gradient = torch.zeros(sum(sizes), device=device)
        self._named = [(str(i), part) for i, part in enumerate(cut(self.gradient))]
        # Only some methods touch the weights. Until then they take no memory.
        self._weights = torch.empty_like(self.gradient)
        parts = cut(self._weights)
        for part, (_, gradient) in zip(parts, self._named, strict=True):
            part.grad = gradient
        stand_in = OPTIMIZERS[optimizer].stand_in(parts)
        parameters, self._outputs = [], {}
        for i, part in enumerate(parts):
            owned = tuple(pairwise(shard_cuts(part.numel(), transport.size))) if owners else None
            parameters.append(Parameter(str(i), part, owned=owned))
            if owned:
                self._outputs[str(i)] = part.view(-1)[slice(*owned[transport.rank])].clone()
        self.synchronizer = Synchronizer(parse_spec(spec), transport, stand_in, parameters)
        if (method := self.synchronizer.method).traits.local:
            self._weights.zero_()
        if isinstance(method, Blockwise) and method.residual_key:
            self._first = torch.zeros_like(self.gradient)
            for part, first in zip(parts, cut(self._first), strict=True):
                second = {"exp_avg_sq": torch.ones_like(part), "step": 1} if method.is_adam else {}
                stand_in.state[part] = {method.residual_key: first, **second}

    def send(self) -> None:
        for name, part in reversed(self._named):
            self.synchronizer.step.submit(name, part, self._outputs.get(name))

    def step(self, gradient: torch.Tensor) -> tuple[float, float]:
        """Return the seconds until the last gradient is handed over, and the seconds after that."""
        self.gradient.copy_(gradient)
        step, driver = self.synchronizer.step, self.synchronizer.step.driver
        sending, rest = seconds(self.send), seconds(step.finish) + seconds(step.before_update)
        if isinstance(driver.method, AdamResidual):
            self._first.lerp_(self.gradient, 1 - driver.method.spec.decay)
        elif isinstance(driver.method, SGDResidual):
            torch.add(self.gradient, self._first, alpha=0.9, out=self._first)
        elif isinstance(driver.method, UpdateMethod):
            self._weights.sub_(self.gradient, alpha=0.1)
        return sending, rest + seconds(step.after_update)


def seconds(action: Callable[[], object]) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    action()
    return now() - start
