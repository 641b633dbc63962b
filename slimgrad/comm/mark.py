"""Letting a thread use a GPU while the script's stream waits in a collective."""

from collections.abc import Iterable

import torch


class Mark:
    """The end of what the calling thread has queued so far, on each GPU."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        gpus = (device for device in set(devices) if device.type == "cuda")
        self._events = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}

    def is_reached(self) -> bool:
        return all(event.query() for event in self._events.values())

    def branch(self) -> None:
        """Move the calling thread, for good, to streams that wait for the mark and no more."""
        for gpu, event in self._events.items():
            # Streams come from a small pool for each priority, and NCCL's has the usual one.
            stream = torch.cuda.Stream(gpu, priority=-1)
            stream.wait_event(event)
            torch.cuda.set_stream(stream)
