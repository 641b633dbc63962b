"""The public calls."""

import functools
import importlib.util
import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from ds_plugins import config as configs
from ds_plugins.gathering import gather
from ds_plugins.nodes import NodeChoice
from ds_plugins.plugin import Plugin
from ds_plugins.seams.building import partitioning_inside
from ds_plugins.support import check_config
from slimgrad.config.settings import Spec
from slimgrad.dropit.options import Options
from slimgrad.errors import ConfigError
from slimgrad.logs import log
from slimgrad.methods.auto import AutoSpec
from slimgrad.patching import Undo, intercept, replace, together

_stock = deepspeed.initialize
_ATTRIBUTE = "slimgrad_plugin"


class Launch:
    """The runner's flags, which override the entries, and what has happened in this process."""

    compression: Spec | None = None
    dropit: Options | None = None
    trial: int | None = None
    saw_engine = saw_entry = False


@functools.wraps(_stock, assigned=())
def initialize(*args: Any, **kwargs: Any) -> Any:
    """`deepspeed.initialize`, which also reads "compressed_communication" and "dropit".

    Without these entries, the engine is stock.
    """
    call = inspect.signature(_stock).bind(*args, **kwargs)
    given = call.arguments
    sources = [given.get("config"), given.get("config_params")]
    sources += [getattr(given.get("args"), f"deep{x}_config", None) for x in ("speed", "scale")]
    config = configs.load(next((source for source in sources if source is not None), {}))
    settings, dropit = configs.read_entry(config), configs.read_dropit(config)
    if Launch.compression:
        _tell_override("compression", Launch.compression, settings and settings[0])
        settings = Launch.compression, settings[1] if settings else configs.Options()
    if Launch.trial:
        settings = settings or (AutoSpec(), configs.Options())
    if Launch.dropit:
        _tell_override("dropit", Launch.dropit, dropit)
        dropit = Launch.dropit
    Launch.saw_engine = True
    Launch.saw_entry |= bool(settings or dropit)
    if settings:
        check_config(config, *settings)
    if isinstance(given.get("config"), os.PathLike):
        given["config"] = os.fspath(given["config"])
    nodes = settings and NodeChoice(config, *settings)
    with partitioning_inside(nodes.settle) if nodes else nullcontext():
        results = _stock(*call.args, **call.kwargs)
    if dropit:
        _apply_dropit(results[0].module, dropit)
    if nodes:
        setattr(results[0], _ATTRIBUTE, Plugin(results[0], nodes))
    return results


def _tell_override(flag: str, given: object, entry: object) -> None:
    if entry not in (None, given) and os.environ.get("RANK", "0") == "0":
        log.warning(f"--{flag} {given} overrides the configuration's {entry}")


def _apply_dropit(model: torch.nn.Module, options: Options) -> None:
    from slimgrad.dropit import apply

    # A pattern may name a layer of another pipeline stage.
    everyone = gather(apply.survey(model))
    apply.check(options, {name: drops for own in everyone for name, drops in own.items()})
    apply.DropIT(model, options)
    if dist.get_rank() == 0:
        apply.announce(model, options)


def install() -> Undo:
    """Make `deepspeed.initialize` read our entries, for libraries that call it themselves.

    Return a function that undoes this.
    """
    undos = []
    if deepspeed.initialize is not initialize and importlib.util.find_spec("accelerate"):
        from accelerate.utils import DeepSpeedPlugin

        undos.append(intercept(DeepSpeedPlugin, "fill_match", _leave_our_auto))
    return together([*undos, replace(deepspeed, "initialize", initialize)])


def _leave_our_auto(stock: Callable[..., None], plugin: Any, /, *args: Any, **kwargs: Any) -> None:
    """Accelerate takes every "auto" for its own, and raises for one that it cannot fill in."""
    path = args[0] if args else kwargs["ds_key_long"]
    if path.split(".")[0] not in (configs.ENTRY, configs.DROPIT):
        stock(plugin, *args, **kwargs)


def stats(engine: Any) -> dict[str, float]:
    """Return this rank's `steps`, `bytes_sent`, `bytes_received`, `dense_bytes` and more."""
    plugin = vars(engine).get(_ATTRIBUTE)
    if plugin is None:
        raise ConfigError(
            f'this engine does not compress: it needs a "{configs.ENTRY}" entry, and '
            "ds_plugins.initialize, ds_plugins.install() or the runner"
        )
    return plugin.stats()
