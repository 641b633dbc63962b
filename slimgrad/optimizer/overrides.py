"""The settings with which an optimizer takes one compressed step, in place of the script's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim import Optimizer

from slimgrad.config.settings import Spec
from slimgrad.optimizer.confinement import confined
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.families import Family, family_of
from slimgrad.optimizer.momentum import MomentumCap
from slimgrad.optimizer.stepper import Group, Stepper
from slimgrad.optimizer.weight_decay import DecayScaling


class Overrides:
    def __init__(self, optimizers: Optimizers, warns: bool) -> None:
        self._cap, self._decay = MomentumCap(optimizers, warns), DecayScaling()
        self._undo = ExitStack()

    def announce(self, spec: Spec) -> None:
        self._cap.follow(spec)
        self._cap.tell()

    def apply(
        self,
        stepper: Stepper,
        spec: Spec,
        amplification: float,
        changes: Callable[[Optimizer, Group], dict[str, Any]],
    ) -> None:
        self._cap.follow(spec)
        self._cap.lower(stepper.optimizer)
        self._undo.callback(self._cap.put_back)
        self._decay.lower(stepper.optimizer, amplification)
        self._undo.callback(self._decay.put_back)
        self._undo.callback(stepper.override(partial(changes, stepper.optimizer)))

    def confine(self, optimizer: Optimizer, local: bool) -> None:
        """Call it only once no code of the script's comes before the optimizer's own."""
        if family_of(optimizer) is Family.MUON:
            self._undo.enter_context(confined(optimizer, local))

    def put_back(self) -> None:
        self._undo.close()
