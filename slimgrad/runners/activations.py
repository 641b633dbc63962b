"""The --dropit flag, where the engine shows only an optimizer."""

import gc
from collections.abc import Collection

import torch

from slimgrad.dropit.options import Options
from slimgrad.optimizer.ensemble import held_by


def drop_in_models_of(optimizer: torch.optim.Optimizer, options: Options, tell: bool) -> bool:
    """Apply DropIT to the models that hold its parameters, and say whether there are any."""
    from slimgrad.dropit import apply

    if not (models := _models_of(optimizer)):
        return False
    apply.check(options, {k: v for model in models for k, v in apply.survey(model).items()})
    for model in models:
        apply.DropIT(model, options)
        if tell:
            apply.announce(model, options)
    return True


def _models_of(optimizer: torch.optim.Optimizer) -> list[torch.nn.Module]:
    models = _models_with(parameters := set(map(id, held_by(optimizer))))
    unowned = parameters - {id(weights) for model in models for weights in model.parameters()}
    if unowned and gc.get_freeze_count():  # The collector does not list what a script has frozen.
        gc.unfreeze()
        models = _models_with(parameters)
        gc.freeze()
    return models


def _models_with(parameters: Collection[int]) -> list[torch.nn.Module]:
    """Return the outermost modules that hold any of them. An optimizer knows no model."""
    gc.collect()
    owners = [
        module
        for module in gc.get_objects()
        if issubclass(type(module), torch.nn.Module)
        and "_modules" in vars(module)
        and any(id(weights) in parameters for weights in module.parameters())
    ]
    inner = {id(child) for module in owners for child in module.children()}
    return [module for module in owners if id(module) not in inner]
