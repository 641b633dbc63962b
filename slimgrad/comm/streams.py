"""Keeping order between CUDA streams."""

import torch


class StreamOrder:
    """Backward may change streams, and a bucket needs the gradients of all of them."""

    def __init__(self) -> None:
        self._latest: dict[torch.device, torch.cuda.Stream] = {}

    def follow(self, device: torch.device) -> None:
        """Queue what comes next behind all that came before. The host does not wait."""
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device)
            if (previous := self._latest.get(device, stream)) != stream:
                stream.wait_stream(previous)
            self._latest[device] = stream

    def catch_up(self) -> None:
        for device in self._latest:
            self.follow(device)
