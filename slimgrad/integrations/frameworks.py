"""What the callbacks for training frameworks share."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from slimgrad.checkpoint.saver import Saver
from slimgrad.config.parsing import SpecLike
from slimgrad.dropit.options import parse_options
from slimgrad.errors import ConfigError
from slimgrad.integrations.ddp import register_ddp_hook
from slimgrad.integrations.fsdp import register_fsdp_hook
from slimgrad.integrations.fsdp_seam import outermost_sharded
from slimgrad.integrations.handle import Handle
from slimgrad.logs import log
from slimgrad.methods.registry import parse_spec
from slimgrad.optimizer.state import has_history
from slimgrad.synchronizer import Synchronizer

FSDP1 = (
    "the model is under FullyShardedDataParallel, which slimgrad cannot compress. Use fully_shard: "
    'under Accelerate write fsdp_version: 2, under Trainer fsdp_config={"version": 2}, and under '
    "Lightning take ModelParallelStrategy."
)
UNWRAPPED = (
    "Trainer leaves a model unwrapped if evaluate() comes before train(): write "
    "eval_on_start=True in its place"
)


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
        if self._spec and is_ddp:
            self._hook = register_ddp_hook(model, list(optimizers), self._spec)
        elif self._spec and len(sharded := [*filter(is_trained, outermost_sharded(model))]) == 1:
            self._hook = register_fsdp_hook(sharded[0], list(optimizers), self._spec)
        elif self._spec and dist.is_initialized() and dist.get_world_size() > 1:
            raise ConfigError(_why_not(model))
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


def is_trained(model: torch.nn.Module) -> bool:
    return any(p.requires_grad for p in model.parameters())


def _why_not(model: torch.nn.Module) -> str:
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        return FSDP1
    if outermost_sharded(model):
        return "only parts of the model are sharded. Call fully_shard on the whole of it too."
    return (
        f"the callback compresses DDP and FSDP2, not a {type(model).__name__}. Under DeepSpeed, "
        f'write a "compressed_communication" entry in its place. {UNWRAPPED}.'
    )
