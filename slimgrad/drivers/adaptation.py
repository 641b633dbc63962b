"""Keeping up with a script that brings other optimizers, or needs common gradients after all."""

import logging
from collections.abc import Callable
from typing import Protocol

from torch.optim import Optimizer

from slimgrad.drivers.choice import AnyMethod, Choice
from slimgrad.drivers.driver import Context
from slimgrad.drivers.step import Step
from slimgrad.errors import ConfigError
from slimgrad.methods.method import Local
from slimgrad.optimizer.hooks import Following
from slimgrad.optimizer.state import drop_foreign_momentum

log = logging.getLogger("slimgrad")


class Lifecycle(Protocol):
    context: Context
    step: Step

    def replan(self) -> None: ...
    def switch(self, method: AnyMethod, gradients: bool) -> None: ...


class Adaptation:
    """All ranks make the same calls."""

    def __init__(self, lifecycle: Lifecycle, choice: Choice) -> None:
        self._lifecycle, self._choice, self._context = lifecycle, choice, lifecycle.context
        self._optimizers, self._tells = self._context.optimizers, self._context.everyone.rank == 0
        self._following: Following | None = None
        self._strangers: list[Optimizer] = []  # To adopt at the next reduction.
        self._groups, self._parted = len(self._optimizers.param_groups), False

    def follow(self) -> Callable[[], None]:
        """Hook the optimizers' steps, and return the undo."""
        stepping, context = self._lifecycle.step.stepping, self._context
        self._following = Following(
            stepping, self._optimizers.members, lambda: {p.held for p in context.trained}
        )
        return self._following.remove

    def replan(self) -> None:
        self._groups = len(self._optimizers.param_groups)
        self._lifecycle.replan()

    def before_reduction(self) -> None:
        step = self._lifecycle.step
        if step.driver.in_update:
            return
        if self._parted:
            step.divergence.average()
            self.require_common_gradients("the script changes the weights by its own gradients")
        if step.stepping.drops_often and self._choice.is_auto and not self._choice.dense:
            self._choice.dense = True
            if self._tells:
                log.warning(
                    "warning: the script often drops this model's gradients, which a residual "
                    "would keep, so auto sends them dense"
                )
            self._choose_anew(gradients=False)
        if self._strangers or self._groups != len(self._optimizers.param_groups):
            self._choose_anew(gradients=False)
        if self._following:
            self._following.follow(self._optimizers.members)
            if self._following.loaded and isinstance(step.driver.method, Local):
                drop_foreign_momentum(self._optimizers)
            self._following.loaded = False

    def adopt(self, optimizer: Optimizer, now: bool) -> None:
        """Follow an optimizer that the script has stepped."""
        self._strangers += [] if optimizer in self._strangers else [optimizer]
        if now:
            self._choose_anew(gradients=True)
            self._lifecycle.step.agree()

    def on_divergence(self, times: int) -> None:
        self._parted = times > 1
        if times == 1 and self._tells:
            log.warning(
                "warning: the ranks' weights differed, and were averaged. Outside "
                "optimizer.step(), change them alike on all ranks, and not by their gradients."
            )

    def require_common_gradients(self, reason: str) -> None:
        """Between steps, leave a method whose gradients are local, or raise."""
        self._parted, method = False, self._lifecycle.step.driver.method
        if not isinstance(method, Local):
            return
        if not self._choice.is_auto:
            raise ConfigError(
                f"{reason}, but under {method.spec.method} each rank has its own gradient and "
                "must step. Use auto or topk."
            )
        if self._tells:
            log.warning(f"warning: {reason}, so auto needs a method that saves fewer bytes")
        self._choice.safe = True
        self._choose_anew(gradients=False)

    def _choose_anew(self, gradients: bool) -> None:
        """`gradients` says that local ones are waiting for an optimizer."""
        while self._strangers:
            self._optimizers.add(self._strangers.pop(0))
        running = self._lifecycle.step.driver.method
        if (method := self._choice.anew(running)) is not running:
            self._lifecycle.switch(method, gradients)
            if self._tells:
                log.info(f"auto goes on with {method.spec}")
        method.update_sections()
        self.replan()
