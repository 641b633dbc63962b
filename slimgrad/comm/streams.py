"""Keeping slimgrad's work on one stream, whichever streams the gradients come on."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from slimgrad.layout.devices import current_stream, default_stream, device_module


class HomeStreams:
    """The stream that is current now, on each device. Hooks run on whichever autograd gives them.

    State, scratch and messages are made, used and freed here, so they need neither waits of their
    own nor `record_stream`. The host never waits.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = {device: current_stream(device) for device in set(devices)}

    def entered(self) -> AbstractContextManager[None]:
        """Work at home, after all that the caller has queued and before all that it will."""
        for device, home in self._streams.items():
            if current_stream(device) != home:
                return self._visit()
        return nullcontext()

    @contextmanager
    def _visit(self) -> Iterator[None]:
        with ExitStack() as stack:
            for device, home in self._streams.items():
                if (caller := current_stream(device)) != home:
                    stack.enter_context(_switched(device, caller, home))
            yield


@contextmanager
def _switched(device: torch.device, caller: Any, home: Any) -> Iterator[None]:
    home.wait_stream(caller)
    try:
        with device_module(device).stream(home):
            yield
    finally:
        caller.wait_stream(home)


def from_default_stream(tensor: torch.Tensor) -> torch.Tensor:
    """Make a tensor that the default stream has produced safe to use, and free, on this one."""
    stream, default = current_stream(tensor.device), default_stream(tensor.device)
    if stream != default:
        stream.wait_stream(default)
        tensor.record_stream(stream)
    return tensor
