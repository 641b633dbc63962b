"""Reading a few numbers from a device, without waiting for what was queued after them."""

from typing import Any

import torch


def runs_ahead(device: torch.device) -> bool:
    """Whether the host only queues the device's work."""
    return device.type != "cpu"


def may_be_set(flag: torch.Tensor) -> bool:
    """The host looks only if it need not wait."""
    return runs_ahead(flag.device) or bool(flag)


class Readback:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._copied = tensor, None
        if tensor.is_cuda:
            self._tensor = tensor.to("cpu", non_blocking=True)  # Into pinned memory.
            self._copied = torch.cuda.current_stream(tensor.device).record_event()

    def is_ready(self) -> bool:
        """Any thread may ask."""
        return self._copied is None or self._copied.query()

    def get(self) -> Any:
        """Return the numbers, as a list."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._tensor.tolist()
