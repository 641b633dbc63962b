"""Addresses and lifetimes for tensors on the meta device, which have neither."""

import heapq
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch

_ALIGNMENT = 512


@dataclass(eq=False)
class Block:
    address: int
    size: int
    is_message: bool = False
    is_scratch: bool = False


class Allocator:
    """Like torch's, it hands out a freed block again, so a loop soon repeats its addresses."""

    def __init__(self) -> None:
        self._blocks: weakref.WeakKeyDictionary[object, Block] = weakref.WeakKeyDictionary()
        self._free: dict[int, list[int]] = defaultdict(list)
        self._end = 1 << 40
        self._events: list[tuple[Block, int]] = []

    def block(self, tensor: torch.Tensor) -> Block:
        storage = tensor.untyped_storage()
        if storage not in self._blocks:
            size = storage.nbytes() + -storage.nbytes() % _ALIGNMENT
            if not self._free[size]:
                self._free[size].append(self._end)
                self._end += size
            self._blocks[storage] = block = Block(heapq.heappop(self._free[size]), size)
            self._events.append((block, 1))
            weakref.finalize(storage, self._release, block)
        return self._blocks[storage]

    def address(self, tensor: torch.Tensor) -> int:
        return self.block(tensor).address + tensor.storage_offset() * tensor.itemsize

    def reset_peak(self) -> None:
        self._events = []

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """What is both made and freed inside is scratch."""
        first = len(self._events)
        yield
        made = {block for block, sign in self._events[first:] if sign > 0}
        for block, sign in self._events[first:]:
            block.is_scratch = sign < 0 and block in made

    def peak(self, scratch: bool) -> int:
        """Return the most bytes alive at once, of those made since the reset, but for messages."""
        made = {block for block, sign in self._events if sign > 0 and not block.is_message}
        made = {block for block in made if block.is_scratch == scratch}
        changes = (sign * block.size for block, sign in self._events if block in made)
        return max(accumulate(changes, initial=0))

    def _release(self, block: Block) -> None:
        heapq.heappush(self._free[block.size], block.address)
        self._events.append((block, -1))
