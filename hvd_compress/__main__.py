"""The runner: ``python -m hvd_compress --compression SPEC script.py args...``."""

from functools import partial

import horovod.torch as hvd

from hvd_compress import elastic, flag, seam
from hvd_compress.compression import Override
from slimgrad.dropit.options import Options
from slimgrad.errors import ConfigError
from slimgrad.runners.activations import drop_in_models_of
from slimgrad.runners.command import Flags, Runner, run


def _switch_on(flags: Flags) -> None:
    if flags.state:
        if elastic.is_on():
            raise ConfigError("--state needs a fixed set of ranks. Leave it out: commit() keeps it")
        seam.name_every_collective()  # A thread votes between steps.
    flag.expect_an_optimizer()
    if flags.compression:
        Override.set(flags.compression)
    seam.watch(partial(_on_built, flags.dropit))


def _on_built(dropit: Options | None, wrapper: seam.Wrapper) -> None:
    Override.used = True
    if dropit and not drop_in_models_of(wrapper.optimizer, dropit, hvd.rank() == 0):
        raise ConfigError("--dropit needs a torch.nn.Module, and none holds these parameters")


if __name__ == "__main__":
    run(Runner("hvd_compress", "Horovod", "horovodrun -np 4 python -m", _switch_on))
