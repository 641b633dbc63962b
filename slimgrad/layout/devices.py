"""The calls for streams, on any kind of device."""

from typing import Any

import torch


def device_module(device: torch.device) -> Any:
    """Return torch.cuda or its like. A device without streams runs in order, as the CPU does."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "current_stream") else torch.cpu


def current_stream(device: torch.device) -> Any:
    return device_module(device).current_stream(device)


def default_stream(device: torch.device) -> Any:
    find = getattr(device_module(device), "default_stream", current_stream)  # torch.cpu has none.
    return find(device)
