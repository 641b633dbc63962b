"""The callback for Lightning."""

import importlib
import importlib.util
import sys
import zipfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from slimgrad.checkpoint import files
from slimgrad.checkpoint.consolidation import Source, entries_in
from slimgrad.checkpoint.saver import Saver
from slimgrad.integrations.frameworks import Compressing
from slimgrad.integrations.loggers import Feed, feed_lightning
from slimgrad.patching import Undo, intercept_one, together

Stock = Callable[..., Any]

_KEY, _FILE = "slimgrad", "slimgrad.pt"
_PACKAGES = "lightning.pytorch", "pytorch_lightning"


def _callback_classes() -> list[type]:
    """Lightning comes as two packages, and a Trainer of one refuses callbacks of the other."""
    used = [name for name in _PACKAGES if name in sys.modules]
    there = [name for name in _PACKAGES if importlib.util.find_spec(name.split(".")[0])]
    return [importlib.import_module(name).Callback for name in used or there or _PACKAGES[1:]]


class LightningCallback(Compressing, *_callback_classes()):  # type: ignore[misc]
    """Compress a Lightning run's communication or activations: ``Trainer(callbacks=[this])``."""

    _saved: Source | None = None
    _undo: Undo | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_saved": None, "_undo": None}

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """A checkpoint's dict would hold all ranks' state in memory, so we go to its file."""
        if self._undo:
            self._undo()
        calls: dict[str, Stock] = {"save_checkpoint": self._save}
        calls |= {"load_checkpoint": self._load} if stage == "fit" else {}
        self._undo = together(
            intercept_one(trainer.strategy, name, partial(around, trainer.strategy))
            for name, around in calls.items()
            if self._spec
        )

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, self._saved = self._saved, None
        self._start(trainer.strategy.model, trainer.optimizers)
        self._resume(saved)
        if self._hook:
            feed_lightning(trainer, Feed(self.stats, counts=True))

    def _save(
        self,
        strategy: Any,
        stock: Stock,
        checkpoint: dict[str, Any],
        filepath: Any,
        storage_options: Any = None,
    ) -> None:
        if not ("optimizer_states" in checkpoint and (synchronizer := self._synchronizer)):
            return stock(checkpoint, filepath, storage_options)
        saver, path = Saver(synchronizer), Path(filepath).expanduser()
        if getattr(strategy, "_save_distributed_checkpoint", False):  # It is a folder.
            stock(checkpoint, filepath, storage_options)
            return saver.save(path / _FILE)
        local = "://" not in str(filepath) and storage_options is None
        if local and _is_stock(strategy, "save_checkpoint"):
            return saver.save(path, lambda ours: checkpoint | {_KEY: ours})
        return stock(checkpoint | {_KEY: saver.gather()}, filepath, storage_options)

    def _load(self, strategy: Any, stock: Stock, path: Any, **options: Any) -> dict[str, Any]:
        if _is_stock(strategy, "load_checkpoint") and zipfile.is_zipfile(path):
            file = files.Mapped(Path(path), options.get("weights_only", False))
            # The script keeps these, and may overwrite the file.
            checkpoint = deepcopy({k: v for k, v in file.content.items() if k != _KEY})
            ours = file.content.get(_KEY)
            file.release()
            self._saved = ours and partial(entries_in, ours, file)
            return checkpoint
        checkpoint = stock(path, **options)
        ours, beside = checkpoint.get(_KEY), Path(path, _FILE)
        self._saved = ours and partial(entries_in, ours)
        if strategy.broadcast(beside.is_file()):
            self._saved = beside
        return checkpoint


def _is_stock(strategy: Any, call: str) -> bool:
    """Say whether all it does is `torch.save` or `torch.load`. Plugins may do anything."""
    own = getattr(type(strategy), call).__qualname__, type(strategy.checkpoint_io).__name__
    return own == (f"Strategy.{call}", "TorchCheckpointIO")
