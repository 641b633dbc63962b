"""Sending each bucket's message to the one rank that owns it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from slimgrad.comm.transport import Pending, Transport

_MOST_HELD = 1 << 24  # Bytes. Messages this large gain nothing from company.


@dataclass(eq=False)
class _Parcel:
    message: torch.Tensor
    owner: int
    sizes: Sequence[int]
    arrival: Pending[torch.Tensor] | None = None


class ToOwners:
    """Messages wait until there is one for every owner, and then share an all-to-all.

    One after another, each would keep only its owner's link busy. All ranks make the same calls.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport, self._flights = transport, 0
        self._held: list[_Parcel] = []
        self._owners: set[int] = set()
        self._bytes = 0

    def send(
        self, message: torch.Tensor, owner: int, sizes: Sequence[int] | None = None
    ) -> Pending[torch.Tensor]:
        """Give the owner all ranks' messages, joined. If their sizes differ, it must know them."""
        parcel = _Parcel(
            message, owner, [len(message)] * self._transport.size if sizes is None else sizes
        )
        self._held.append(parcel)
        self._owners.add(owner)
        self._bytes += len(message) * (sizes is None)  # Ranks must come to the same count.
        if len(self._owners) == self._transport.size or self._bytes >= _MOST_HELD:
            self._start()

        def wait() -> torch.Tensor:
            if parcel.arrival is None:
                self._start()
            assert parcel.arrival is not None
            return parcel.arrival()

        return wait

    def _start(self) -> None:
        transport, parcels = self._transport, sorted(self._held, key=lambda parcel: parcel.owner)
        self._held, self._owners, self._bytes = [], set(), 0
        sent, own = [0] * transport.size, [p for p in parcels if p.owner == transport.rank]
        for parcel in parcels:
            sent[parcel.owner] += len(parcel.message)
        received = [sum(parcel.sizes[rank] for parcel in own) for rank in range(transport.size)]
        joined = torch.cat([p.message for p in parcels]) if parcels[1:] else parcels[0].message
        pending = transport.all_to_all(f"owners.{self._flights}", joined, sent, received)
        self._flights += 1
        sizes = [parcel.sizes[rank] for rank in range(transport.size) for parcel in own]
        places, arrived = {id(parcel): place for place, parcel in enumerate(own)}, cache(pending)

        def take(place: int | None) -> torch.Tensor:
            if place is None or len(places) == 1:
                return arrived()[: 0 if place is None else None]
            return torch.cat(arrived().split(sizes)[place :: len(places)])

        for parcel in parcels:
            parcel.arrival = partial(take, places.get(id(parcel)))
