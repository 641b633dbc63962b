"""Dropping what was left unsent, when the script has gone back to earlier weights."""

from slimgrad.drivers.driver import Context
from slimgrad.drivers.step import Observer, Step
from slimgrad.kernels import readback
from slimgrad.layout.state import Role
from slimgrad.methods.method import UpdateMethod


class Rollback(Observer):
    def __init__(self, context: Context, step: Step) -> None:
        self._context, self._step = context, step

    def see_optimizer_loaded(self) -> None:
        # One rank may load alone and broadcast, and must not be alone in dropping common state.
        roles = self._step.driver.method.roles.values()
        self._context.history.optimizer_loaded = Role.COMMON not in roles

    def before_reduction(self) -> None:
        driver = self._step.driver
        if driver.method.roles and not driver.in_update:
            flag = self._context.history.begin_step()
            if flag is not None and readback.may_be_set(flag):
                driver.roll_back(flag)

    def after_update(self, exchanged: bool) -> None:
        # The driver of such a method has done so itself.
        if not (exchanged and isinstance(self._step.driver.method, UpdateMethod)):
            self._context.history.note()

    def reset(self) -> None:
        if not self._context.engine.sharded:  # Or it has no weights, and rolls back by checkpoint.
            self._context.history.follow(self._context.trained)

    def on_load(self) -> None:
        self._context.history.forget()
