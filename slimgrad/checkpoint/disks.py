"""A checkpoint's folder, on hosts that may or may not share a disk."""

import hashlib
import json
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from slimgrad.comm import objects
from slimgrad.comm.agreement import gather_json, on_all_ranks
from slimgrad.comm.transport import Transport, broadcast
from slimgrad.logs import log

T = TypeVar("T")

_PIECE = 1 << 26  # Bytes.


class Disks:
    """Every rank makes each call, and all raise if one does."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport, self._device = transport, device

    def everywhere(self, action: Callable[[], T]) -> T:
        return on_all_ranks(self._transport, self._device, action)

    def gather(self, value: Any) -> list[Any]:
        """Give every rank each rank's value, which JSON must be able to hold."""
        return gather_json(self._transport, "disks", value, self._device)

    def sharing(self, folder: Path) -> list[int]:
        """Return the ranks for which the folder is the one that this rank sees."""
        token = self.gather(uuid.uuid4().hex)[0]
        marks = [folder / f".{token}.{rank}" for rank in range(self._transport.size)]
        self.everywhere(marks[self._transport.rank].touch)
        # A listing is fresher than a look-up on a network disk.
        seen = self.everywhere(lambda: set(folder.iterdir()))
        marks[self._transport.rank].unlink()
        return [rank for rank, mark in enumerate(marks) if mark in seen]

    def fetch(self, folder: Path, wants: Callable[[int, str], bool]) -> set[str]:
        """Copy in the files that a rank wants and only others have. Return the names of all."""
        for _ in range(self._transport.size + 1):  # Others may share the disk that has been filled.
            listings = self._listings(folder)
            holders = {name: rank for rank, listing in enumerate(listings) for name in listing}
            lacks = (
                (rank, [name for name in holders if name not in listing and wants(rank, name)])
                for rank, listing in enumerate(listings)
            )
            target, names = next((lack for lack in lacks if lack[1]), (0, []))
            if not names:
                break
            sizes = {name: listings[holders[name]][name] for name in names}
            if self._transport.rank == 0:
                log.warning(
                    f"rank {target} lacks {len(names)} file(s) in {folder}, so other hosts send it "
                    f"{sum(sizes.values()) / 1e6:,.1f} MB"
                )
            for name in names:
                self._send(folder / name, sizes[name], holders[name], target)
        return set(holders)

    def _listings(self, folder: Path) -> list[dict[str, int]]:
        """Return each rank's. Each has a file for every rank, so those alike travel only once."""
        own = json.dumps(self.everywhere(lambda: _listing(folder))).encode()
        digests = self.gather(hashlib.sha256(own).hexdigest())
        told = {
            digest: json.loads(objects.tell(self._transport, self._device, own, rank))
            for digest, rank in {digest: rank for rank, digest in enumerate(digests)}.items()
        }
        return [told[digest] for digest in digests]

    def _send(self, path: Path, size: int, source: int, target: int) -> None:
        rank = self._transport.rank
        partial = path.with_name(f".{path.name}.partial")

        def read(start: int) -> torch.Tensor:
            piece = torch.empty(min(_PIECE, size - start) * (rank == source), dtype=torch.uint8)
            if rank == source:
                with path.open("rb") as file:
                    file.seek(start)
                    if file.readinto(piece.numpy().data) < len(piece):
                        raise OSError(f"{path} has changed while it was being sent")
            return piece

        def write(start: int, piece: torch.Tensor) -> None:
            if rank == target:
                path.parent.mkdir(parents=True, exist_ok=True)
                with partial.open("ab" if start else "wb") as file:
                    file.write(piece.cpu().numpy().data)
                if start + len(piece) == size:
                    partial.replace(path)

        for start in range(0, max(size, 1), _PIECE):
            piece = self.everywhere(lambda: read(start)).to(self._device)  # noqa: B023
            arrived = broadcast(self._transport, "file", piece, min(_PIECE, size - start), source)
            self.everywhere(lambda: write(start, arrived))  # noqa: B023


def _listing(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_size for path in sorted(files)}
