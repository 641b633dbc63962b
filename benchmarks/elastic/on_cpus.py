"""Run a script with Accelerate's FSDP2 on CPUs, for which it would take DDP: ``on_cpus SCRIPT``."""

import runpy
import sys

from accelerate import state
from accelerate.utils import DistributedType

from slimgrad.patching import intercept


def _as_on_gpus(stock, made, *args, fsdp_plugin=None, **kwargs) -> None:
    stock(made, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin:
        made.distributed_type, made.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
        state.PartialState._shared_state["distributed_type"] = DistributedType.FSDP


if __name__ == "__main__":
    intercept(state.AcceleratorState, "__init__", _as_on_gpus)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
