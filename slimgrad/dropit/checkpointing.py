"""Activation checkpointing by block, as the peer that DropIT is compared with."""

from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from slimgrad.patching import Undo, replace, together

_checkpoint: Any = partial(checkpoint, use_reentrant=False)


def checkpoint_blocks(model: nn.Module) -> Undo | None:
    """Use a Hugging Face model's own switch, or else find the blocks. There may be none."""
    if switches := [m for m in model.modules() if hasattr(m, "gradient_checkpointing")]:
        settings = {"gradient_checkpointing": True, "_gradient_checkpointing_func": _checkpoint}
        return together([replace(m, *item) for m in switches for item in settings.items()])
    undos = [replace(m, "_call_impl", partial(_checkpoint, m._call_impl)) for m in _blocks(model)]
    return together(undos) if undos else None


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Return the innermost members of lists that hold several layers, such as a ResNet's blocks."""
    found = []
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential)
        deep = sum(p.dim() > 1 for p in child.parameters()) > 1
        is_block = listed and deep and not isinstance(child, nn.ModuleList)
        found += _blocks(child) or ([child] if is_block else [])
    return found
