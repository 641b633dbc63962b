"""The callback for Lightning."""

import importlib
import importlib.util
import sys
from typing import Any

from slimgrad.checkpoint.saver import Saver
from slimgrad.integrations.frameworks import Compressing

_KEY = "slimgrad"
_PACKAGES = "lightning.pytorch", "pytorch_lightning"


def _callback_classes() -> list[type]:
    """Lightning comes as two packages, and a Trainer of one refuses callbacks of the other."""
    used = [name for name in _PACKAGES if name in sys.modules]
    there = [name for name in _PACKAGES if importlib.util.find_spec(name.split(".")[0])]
    return [importlib.import_module(name).Callback for name in used or there or _PACKAGES[1:]]


class LightningCallback(Compressing, *_callback_classes()):  # type: ignore[misc]
    """Compress a Lightning run's communication or activations: ``Trainer(callbacks=[this])``."""

    _saved: dict[str, Any] | None = None

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(_KEY) if trainer.state.fn == "fit" else None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, self._saved = self._saved, None
        self._start(trainer.strategy.model, trainer.optimizers)
        self._resume(saved and (lambda: saved))

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # Lightning's own test, so that the figures come with its other metrics.
        if (
            trainer._logger_connector.should_update_logs
            and not trainer.fit_loop._should_accumulate()
        ):
            step = trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in trainer.loggers if self._hook else ():
                logger.log_metrics(self._figures(), step)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if "optimizer_states" in checkpoint and (synchronizer := self._synchronizer):
            checkpoint[_KEY] = Saver(synchronizer).gather()
