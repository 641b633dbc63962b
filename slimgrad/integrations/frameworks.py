"""What the callbacks for training frameworks share."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from slimgrad.checkpoint.saver import Saver
from slimgrad.config.parsing import SpecLike
from slimgrad.dropit.options import parse_options
from slimgrad.errors import ConfigError
from slimgrad.integrations.ddp import register_ddp_hook
from slimgrad.integrations.fsdp import register_fsdp_hook
from slimgrad.integrations.fsdp_seam import is_sharded
from slimgrad.integrations.handle import Handle
from slimgrad.logs import log
from slimgrad.methods.registry import parse_spec
from slimgrad.optimizer.state import has_history
from slimgrad.synchronizer import Synchronizer


class Compressing:
    """The framework wraps the model and makes the optimizers anew for each run."""

    def __init__(self, compression: SpecLike | None = "auto", dropit: object = None) -> None:
        """
        Args:
            compression: a spec, or None for stock communication.
            dropit: as for the flag: "auto", a share such as 0.9, text or a dict.

        Raises:
            ConfigError: for a bad spec or setting.
        """
        self._spec = None if compression is None else parse_spec(compression)
        self._dropit = None if dropit is None or dropit is False else parse_options(dropit)
        self._hook: Handle | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hook": None}

    def stats(self) -> dict[str, float]:
        """Return this rank's figures for the latest run, as a hook's `stats` does."""
        return (self._hook or Handle()).stats()

    def _start(self, model: Any, optimizers: Sequence[Any]) -> None:
        if self._hook:
            self._hook.remove()
        self._hook, model = None, getattr(model, "_orig_mod", model)
        is_ddp = isinstance(model, DistributedDataParallel)
        if self._spec and (is_ddp or is_sharded(model)):
            register = register_ddp_hook if is_ddp else register_fsdp_hook
            self._hook = register(model, list(optimizers), self._spec)
        elif self._spec and dist.is_initialized() and dist.get_world_size() > 1:
            raise ConfigError(
                f"the callback compresses DDP and FSDP2, not a {type(model).__name__}. "
                'Under DeepSpeed, write a "compressed_communication" entry in its place.'
            )
        elif self._spec:
            log.warning("there is one rank, so nothing is sent or compressed")
        if self._dropit:
            self._drop_in(model.module if is_ddp else model)

    def _drop_in(self, model: torch.nn.Module) -> None:
        from slimgrad.dropit import apply

        assert self._dropit
        apply.check(self._dropit, apply.survey(model))
        apply.DropIT(model, self._dropit)

    @property
    def _synchronizer(self) -> Synchronizer | None:
        return self._hook._refreshed() if self._hook else None

    def _resume(self, source: Any) -> None:
        """Load a file, or what a call gives. With None, say what a resumed run has lost."""
        if not (synchronizer := self._synchronizer):
            return
        if source is not None:
            Saver(synchronizer).load(source, settings=False)
        elif has_history(synchronizer.optimizers):
            Saver(synchronizer).tell_loss("Its checkpoint was saved without this callback.")

    def _figures(self) -> dict[str, float]:
        figures = self._hook.stats() if self._hook else {}
        return {f"slimgrad/{key}": float(value) for key, value in figures.items()}
