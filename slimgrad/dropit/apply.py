"""Switching DropIT on and off."""

from collections.abc import Mapping, Sequence

import torch

from slimgrad.config.names import matching
from slimgrad.dropit import graphs, watch
from slimgrad.dropit.options import DROP, Options, parse_options
from slimgrad.dropit.roles import is_layer, key_of, role_of
from slimgrad.errors import ConfigError
from slimgrad.logs import log


class DropIT:
    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        for earlier in watch.watchers(model):
            earlier.remove()
        self._model, self._policy = model, watch.Policy(options)
        watch.watch(self._policy, model)
        graphs.notice_hooks()

    def remove(self) -> None:
        """Restore the model. Under activation checkpointing, wait until backward has run."""
        self._policy.options = None
        watch.end_pass()
        for watcher in watch.watchers(self._model):
            if watcher.policy is self._policy:
                watcher.remove()


def apply_dropit(
    model: torch.nn.Module,
    drop: float | str = DROP,
    other_layers: str | None = None,
    *,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    values: str | None = None,
    select: str | None = None,
    bits: int | None = None,
    head: str | None = None,
) -> DropIT:
    """Make a model keep less for its backward pass. Applying it again replaces the settings.

    Args:
        drop: the share of each linear or convolution layer's input, the smallest entries, that
            its weight's gradient goes without. Or "auto", which picks every setting not given.
            Text may hold other settings too, as in "auto,bits=3".
        other_layers: "keep"; "lossless", the default (ReLU, dropout and max-pool, with the same
            gradients); "quantize" (also what layers, norms, activation functions and attention
            save, in few bits); or "rebuild" (also recompute a layer's input where that is cheap).
        include: name patterns of the layers that drop. By default, all do.
        exclude: name patterns of modules in which nothing is lossy.
        values: the type of the entries that are kept, "exact" or "bf16".
        select: "fair", the default, or "paper", under which small features may keep nothing.
        bits: for most quantized entries, from 2 to 8. The default is 4.
        head: "keep", the default, or "sliced": a language model's logits are made on demand.

    Raises:
        ConfigError: for a bad setting, or a pattern that matches nothing.
    """
    keys: dict[str, object]
    keys = {"other_layers": other_layers, "values": values, "select": select, "bits": bits}
    keys |= {"head": head, "include": include or None, "exclude": exclude or None}
    given = drop if isinstance(drop, str) else {"drop": drop}
    options = parse_options(given, **{k: v for k, v in keys.items() if v is not None})
    check(options, survey(model))
    return DropIT(model, options)


def survey(model: torch.nn.Module) -> dict[str, bool]:
    """Return the name of each module, and whether it is a layer that can drop."""
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ConfigError(
            f"dropit: expected a torch.nn.Module that is not scripted, got {type(model).__name__}"
        )
    return {name: is_layer(type(module)) for name, module in model.named_modules() if name}


def check(options: Options, modules: Mapping[str, bool]) -> None:
    layers = [name for name, drops in modules.items() if drops]
    matching(options.include, layers, "dropit: include", "linear or convolution layer")
    matching(options.exclude, list(modules), "dropit: exclude", "module")


def announce(model: torch.nn.Module, options: Options) -> None:
    roles = (role_of(key_of(options, name), type(module)) for name, module in model.named_modules())
    dropping = f": {sum(role.drops for role in roles)} layers drop inputs" if options.drop else ""
    log.info(f"dropit:{options} on {type(model).__name__}{dropping}")
