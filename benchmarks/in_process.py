"""Many ranks in one process, running the shipped synchronizer over a Transport in memory."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import torch

from slimgrad import parse_spec
from slimgrad.checkpoint.saver import Saver
from slimgrad.comm.transport import Pending, Transport
from slimgrad.layout.buckets import Parameter
from slimgrad.synchronizer import Synchronizer

T = TypeVar("T")


class _PeerFailed(Exception):
    pass


class _World:
    def __init__(self, size: int) -> None:
        self.size = size
        self.turn = threading.Condition()  # Held by the one rank that is running.
        self.posts: dict[int, tuple[str, dict[int, Any]]] = {}  # By their order of issue.
        self.gone: set[int] = set()


class InProcessTransport:
    """Collectives meet by their order, as on NCCL, and must have one name, as under Horovod."""

    sends_ragged_at_once = True

    def __init__(self, world: _World, rank: int) -> None:
        self._world, self.rank, self.size = world, rank, world.size
        self._issued = count()

    def all_reduce(self, name: str, tensor: torch.Tensor) -> Pending[torch.Tensor]:
        wait = self._post(f"all_reduce '{name}' of {tensor.numel()} {tensor.dtype}", tensor.clone())
        return lambda: tensor.copy_(sum(wait()))

    def all_gather(
        self, name: str, message: torch.Tensor, sizes: Sequence[int]
    ) -> Pending[torch.Tensor]:
        wait = self._post(f"all_gather '{name}' of {list(sizes)}", message.clone())
        return lambda: torch.cat(wait())

    def all_gather_ragged(self, name: str, message: torch.Tensor) -> Pending[list[torch.Tensor]]:
        return self._post(f"all_gather_ragged '{name}'", message.clone())

    def all_to_all(
        self, name: str, messages: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[torch.Tensor]:
        wait = self._post(f"all_to_all '{name}'", messages.clone().split(list(sent)))
        return lambda: torch.cat([pieces[self.rank] for pieces in wait()])

    def _post(self, call: str, item: T) -> Pending[list[T]]:
        world, key = self._world, next(self._issued)
        first, items = world.posts.setdefault(key, (call, {}))
        if call != first:
            raise RuntimeError(f"rank {self.rank} has {call} in the same place as others' {first}")
        items[self.rank] = item
        if len(items) == self.size:
            del world.posts[key]
            world.turn.notify_all()

        def wait() -> list[T]:
            world.turn.wait_for(lambda: len(items) == self.size or world.gone - items.keys())
            if len(items) < self.size:
                raise _PeerFailed(f"a rank ended before it joined {call}")
            return [items[rank] for rank in range(self.size)]

        return wait


def run_ranks(size: int, body: Callable[[Transport], T]) -> list[T]:
    """Run `body` as each rank. Ranks take turns, and change over only when one waits."""
    world = _World(size)

    def run(rank: int) -> T:
        with world.turn:
            try:
                return body(InProcessTransport(world, rank))
            finally:
                world.gone.add(rank)
                world.turn.notify_all()

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    # The first cause is more telling than the failures that it led to.
    for future in sorted(futures, key=lambda f: isinstance(f.exception(), _PeerFailed)):
        future.result()
    return [future.result() for future in futures]


class WithSaver:
    """A synchronizer's calls and its saver's."""

    def __init__(self, synchronizer: Synchronizer) -> None:
        self.synchronizer = synchronizer

    def __getattr__(self, name: str) -> Any:
        owner = self.synchronizer
        return getattr(owner if hasattr(owner, name) else Saver(owner), name)


class Compressed(WithSaver):
    """The least adapter: it reduces all gradients just before the optimizer's step."""

    def __init__(
        self,
        spec: str,
        transport: Transport,
        optimizer: torch.optim.Optimizer | list[torch.optim.Optimizer],
        named_parameters: Iterable[tuple[str, torch.Tensor]],
    ) -> None:
        self.optimizer = optimizer
        self._parameters = [Parameter(name, p) for name, p in named_parameters]
        super().__init__(Synchronizer(parse_spec(spec), transport, optimizer, self._parameters))
        self.synchronizer.attach()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.synchronizer.average_parameters()
        with torch.no_grad():
            yield

    def synchronize(self) -> None:
        for parameter in self._parameters:
            self.synchronizer.step.submit(parameter.name, parameter.weights.grad)
        self.synchronizer.step.finish()

    def step(self) -> None:
        self.synchronize()
        for optimizer in self.synchronizer.optimizers.members:
            optimizer.step()
