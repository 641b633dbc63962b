"""Running the buckets' collectives side by side."""

from collections import deque
from collections.abc import Generator
from typing import Any, Generic, TypeVar

import torch

from slimgrad.comm.transport import Pending
from slimgrad.diagnostics.health import Health

T = TypeVar("T")

# Yields each collective that it starts, and is resumed with the result.
Collectives = Generator[Pending[Any], Any, T]


class Pipeline(Generic[T]):
    def __init__(self, health: Health) -> None:
        self._health = health
        self._waiting: deque[tuple[int, Collectives[T], Pending[Any]]] = deque()

    @torch.no_grad()
    def start(self, collectives: Collectives[T]) -> None:
        """Run a bucket up to its first collective. It waits for no other rank."""
        with self._health.timing("encode"):
            self._waiting.append((len(self._waiting), collectives, next(collectives)))

    @torch.no_grad()
    def finish(self) -> list[T]:
        """Resume the buckets in turn, so that one's reply travels while the next is decoded."""
        results: dict[int, T] = {}
        while self._waiting:
            index, collectives, pending = self._waiting.popleft()
            with self._health.timing("wait"):
                arrived = pending()
            with self._health.timing("decode"):
                try:
                    self._waiting.append((index, collectives, collectives.send(arrived)))
                except StopIteration as done:
                    results[index] = done.value
        return [results[index] for index in range(len(results))]
