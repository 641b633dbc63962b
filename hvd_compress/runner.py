"""What the runner's flags do under Horovod."""

from functools import partial
from typing import Any

import horovod.runner
import horovod.torch as hvd

from hvd_compress import elastic, flag, seam
from hvd_compress.compression import Override
from hvd_compress.side_channel import over_rendezvous
from slimgrad.dropit.options import Options
from slimgrad.errors import ConfigError
from slimgrad.patching import Undo, intercept, together
from slimgrad.runners.activations import drop_in_models_of
from slimgrad.runners.command import Flags, Runner, start
from slimgrad.runners.trial.ending import Ranks


def _switch_on(flags: Flags) -> Undo:
    if flags.state and elastic.is_on():
        raise ConfigError("--state needs a fixed set of ranks. Leave it out: commit() keeps it")
    undos = [flag.expect_an_optimizer()]
    undos += [Override.set(flags.compression)] if flags.compression else []
    undos += [seam.watch(partial(_on_built, flags.dropit))]
    undos += [intercept(each, "run", partial(_on_run, flags)) for each in (horovod, horovod.runner)]
    return together(undos)


def _on_built(dropit: Options | None, wrapper: seam.Wrapper) -> None:
    Override.used = True
    if dropit and not drop_in_models_of(wrapper.optimizer, dropit, hvd.rank() == 0):
        raise ConfigError("--dropit needs a torch.nn.Module, and none holds these parameters")


def _on_run(flags: Flags, stock: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    """The script starts its ranks itself, and they are given only this function."""
    if flags.trial:
        raise ConfigError(
            "--trial cannot stop the ranks of horovod.run. Start them with horovodrun"
        )
    Override.used = True
    return stock(partial(_in_worker, flags, func), *args, **kwargs)


def _in_worker(flags: Flags, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    start(RUNNER, flags)
    return func(*args, **kwargs)


def _ranks() -> Ranks:
    if not hvd.is_initialized() or hvd.size() == 1:
        return Ranks()
    if not (channel := over_rendezvous("slimgrad.trial")):
        raise ConfigError("--trial cannot stop the ranks under MPI. Add --gloo to horovodrun.")
    return Ranks(hvd.rank(), hvd.size(), channel)


RUNNER = Runner("hvd_compress", "Horovod", "horovodrun -np 4 python -m", _switch_on, ranks=_ranks)
