"""Gradient and activation compression for PyTorch training on slow networks and small memory."""

import importlib
from typing import TYPE_CHECKING, Any

from slimgrad.errors import ConfigError
from slimgrad.integrations.ddp import register_ddp_hook
from slimgrad.integrations.fsdp import register_fsdp_hook
from slimgrad.methods.custom import register_method
from slimgrad.methods.registry import parse_spec

if TYPE_CHECKING:
    from slimgrad.dropit.apply import apply_dropit
    from slimgrad.dropit.report import memory_report
    from slimgrad.integrations.lightning import LightningCallback as LightningCallback
    from slimgrad.integrations.trainer import TrainerCallback as TrainerCallback

__version__ = "0.4.0"
__all__ = [
    "ConfigError",
    "apply_dropit",
    "memory_report",
    "parse_spec",
    "register_ddp_hook",
    "register_fsdp_hook",
    "register_method",
]

# These take seconds to import, so only those who use them pay. The callbacks are public too, but
# `import *` must not need their frameworks.
_LAZY = {
    "apply_dropit": "dropit.apply",
    "memory_report": "dropit.report",
    "LightningCallback": "integrations.lightning",
    "TrainerCallback": "integrations.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'slimgrad' has no attribute '{name}'")
    return getattr(importlib.import_module(f"slimgrad.{_LAZY[name]}"), name)
