"""Switching DropIT on and off."""

import logging
from collections.abc import Mapping, Sequence

import torch

from slimgrad.config.names import matching
from slimgrad.dropit import watch
from slimgrad.dropit.layers import is_layer
from slimgrad.dropit.options import DROP, Options, parse_options
from slimgrad.dropit.saving import check_torch
from slimgrad.errors import ConfigError

log = logging.getLogger("slimgrad")


class Handle:
    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        for earlier in watch.watchers(model):
            earlier.remove()
        self._model, self._policy = model, watch.Policy(options)
        watch.watch(self._policy, model)

    def remove(self) -> None:
        """Restore the model. Under activation checkpointing, wait until backward has run."""
        self._policy.options = None
        watch.end_pass()
        for watcher in watch.watchers(self._model):
            if watcher.policy is self._policy:
                watcher.remove()


def apply_dropit(
    model: torch.nn.Module,
    drop: float = DROP,
    other_layers: str = "lossless",
    *,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    values: str = "exact",
) -> Handle:
    """Make a model keep less for its backward pass. Applying it again replaces the settings.

    Args:
        drop: the share of each linear or convolution layer's input, the smallest entries, that
            its weight's gradient goes without.
        other_layers: "keep", "lossless" (ReLU, dropout and max-pool, with the same gradients) or
            "quantize" (also norms, activation functions, attention and products, in few bits).
        include: name patterns of the layers that drop. By default, all do.
        exclude: name patterns of modules in which nothing is lossy.
        values: the type of the entries that are kept, "exact" or "bf16".

    Raises:
        ConfigError: for a bad setting, or a pattern that matches nothing.
    """
    given = {"drop": drop, "other_layers": other_layers, "values": values}
    options = parse_options(given | {"include": include or (), "exclude": exclude or ()})
    check(options, survey(model))
    return Handle(model, options)


def survey(model: torch.nn.Module) -> dict[str, bool]:
    """Return the name of each module, and whether it is a layer that can drop."""
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ConfigError(
            f"dropit: expected a torch.nn.Module that is not scripted, got {type(model).__name__}"
        )
    return {name: is_layer(module) for name, module in model.named_modules() if name}


def check(options: Options, modules: Mapping[str, bool]) -> None:
    check_torch()
    layers = [name for name, drops in modules.items() if drops]
    matching(options.include, layers, "dropit: include", "linear or convolution layer")
    matching(options.exclude, list(modules), "dropit: exclude", "module")


def announce(model: torch.nn.Module, options: Options) -> None:
    count = sum(watch.role(module, name, options)[0] for name, module in model.named_modules())
    log.info(f"dropit:{options} on {type(model).__name__}: {count} layers drop inputs")
