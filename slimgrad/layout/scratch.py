"""Memory that buckets use in turn."""

import torch


class Scratch:
    """One bucket's worth of fp32 memory for each use."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.device], torch.Tensor] = {}

    def take(self, size: int, device: torch.device, use: str = "staging") -> torch.Tensor:
        key = use, device
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers.pop(key, None)
            self._buffers[key] = torch.empty(size, dtype=torch.float32, device=device)
        return self._buffers[key][:size]
