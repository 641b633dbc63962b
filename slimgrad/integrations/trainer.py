"""The callback for Hugging Face's Trainer."""

import traceback
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from slimgrad.comm.agreement import gather_bytes
from slimgrad.errors import ConfigError
from slimgrad.integrations.frameworks import Compressing
from slimgrad.patching import replace

_FILE = "slimgrad.pt"


class TrainerCallback(Compressing, transformers.TrainerCallback):
    """Compress a Trainer's communication or activations: ``Trainer(callbacks=[this])``."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run = _running_loop()
        trainer, resumed = run["self"], run["resume_from_checkpoint"]
        self._start(trainer.model_wrapped, [trainer.optimizer])
        self._folder = trainer._get_output_dir(run["trial"])
        if resumed and (synchronizer := self._synchronizer):
            path, context = Path(resumed, _FILE), synchronizer.context
            found = gather_bytes(
                context.everyone.transport, "file", bytes([path.is_file()]), context.device
            )
            self._resume(path if found[0][0] else None)
        stock = trainer.log

        # Loggers are callbacks that come before this one, so `on_log` would be too late.
        def log(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            stock(logs | self._figures() if "loss" in logs else logs, *args, **kwargs)

        self._stop_logging()
        self._stop_logging = replace(trainer, "log", log)  # type: ignore[method-assign]

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hook and not args.save_only_model:
            folder = Path(self._folder, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
            self._hook.save(folder / _FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_logging()
        del self._stop_logging

    def _stop_logging(self) -> None:
        pass


def _running_loop() -> dict[str, Any]:
    """Callbacks are told neither of the wrapped model nor of the checkpoint that was loaded."""
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_locals
        if isinstance(names.get("self"), transformers.Trainer) and "trial" in names:
            return names
    raise ConfigError("this callback works only in Trainer.train(). Use register_ddp_hook instead")
