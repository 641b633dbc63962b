"""Memory that buckets use in turn."""

from typing import Any

import torch

from slimgrad.layout.devices import current_stream


class Scratch:
    """One bucket's worth of fp32 memory for each use."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.device], torch.Tensor] = {}
        self._streams: dict[tuple[str, torch.device], Any] = {}  # On which they were made.

    def take(self, size: int, device: torch.device, use: str = "staging") -> torch.Tensor:
        key = use, device
        if key not in self._buffers or len(self._buffers[key]) < size:
            stream = current_stream(device)
            if (owner := self._streams.get(key, stream)) != stream:
                owner.wait_stream(stream)  # It gets the old memory back, and may use it at once.
            self._streams[key] = stream
            self._buffers.pop(key, None)
            self._buffers[key] = torch.empty(size, dtype=torch.float32, device=device)
        return self._buffers[key][:size]
