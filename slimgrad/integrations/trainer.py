"""The callback for Hugging Face's Trainer."""

import traceback
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from slimgrad.comm.agreement import gather_bytes
from slimgrad.errors import ConfigError
from slimgrad.integrations.frameworks import Compressing
from slimgrad.integrations.loggers import Feed, feed_trainer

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
        if self._hook:
            feed_trainer(trainer, Feed(self.stats, counts=True))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hook and not args.save_only_model:
            folder = Path(self._folder, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
            self._hook.save(folder / _FILE)


def _running_loop() -> dict[str, Any]:
    """Callbacks are told neither of the wrapped model nor of the checkpoint that was loaded."""
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_locals
        if isinstance(names.get("self"), transformers.Trainer) and "trial" in names:
            return names
    raise ConfigError("this callback works only in Trainer.train(). Use register_ddp_hook instead")
