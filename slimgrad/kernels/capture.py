"""Keeping out of CUDA graphs. A replay runs no Python, so it would repeat one step's decisions."""

import torch

from slimgrad.errors import ConfigError


def refuse_capture(what: str) -> None:
    """Call it before any state changes."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise ConfigError(
            f"{what} cannot be captured in CUDA graphs, whose replays would skip slimgrad's "
            "Python. Turn the capture off; in torchtitan, with --training.disable_cuda_graphs. "
            'torch.compile(model, mode="reduce-overhead") leaves that Python outside its graphs.'
        )
