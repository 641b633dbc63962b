"""Finding a script's DDP or FSDP2 models and their optimizers, in whichever order they are made.

A model is compressed from its first forward pass for training at which it has an optimizer.
"""

import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed._composable.fsdp
import torch.distributed.fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from slimgrad.config.settings import Spec
from slimgrad.errors import ConfigError
from slimgrad.integrations import ddp, fsdp
from slimgrad.integrations.handle import Handle
from slimgrad.logs import log
from slimgrad.optimizer.ensemble import holds_any, inside
from slimgrad.optimizer.hooks import before_any_step
from slimgrad.patching import Around, Undo, before_forward, intercept, replace, together
from slimgrad.runners.activations import drop_in_models_of
from slimgrad.runners.command import Flags
from slimgrad.runners.meshes import Meshes
from slimgrad.synchronizer import Synchronizer

Stock = Callable[..., Any]

_OWN_HOOK = (
    "the script registers a communication hook of its own, and DDP takes only one. Take it out of "
    "the script, or run without --compression."
)
_OTHER_RUNNERS = {"deepspeed": "ds_plugins", "horovod.torch": "hvd_compress"}


class Discovery:
    def __init__(self, flags: Flags) -> None:
        self._spec, self._dropit = flags.compression, flags.dropit
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._served: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._waiting: weakref.WeakKeyDictionary[torch.nn.Module, Undo] = (
            weakref.WeakKeyDictionary()
        )
        self._attached: list[tuple[weakref.ref[Handle], weakref.ref[Synchronizer]]] = []
        self._seen = dict.fromkeys(("model", "forward", "hook", "dropit"), False)
        self._registering = False
        self._undos = undos = [intercept(Optimizer, "__init__", self._on_optimizer)]
        undos.append(replace(Handle, "maker", self._on_hook))
        if not self._spec:
            return
        self._meshes = Meshes(self._spec)
        undos.append(before_any_step(self._on_step))
        on_ddp: dict[str, Around] = {"__init__": self._on_ddp, "_pre_forward": self._on_ddp_forward}
        for name in "register_comm_hook", "_register_builtin_comm_hook":
            on_ddp[name] = self._on_comm_hook
        undos += (intercept(DistributedDataParallel, *each) for each in on_ddp.items())
        for module in torch.distributed.fsdp, torch.distributed._composable.fsdp:
            undos.append(intercept(module, "fully_shard", self._on_fully_shard))

    def remove(self) -> None:
        """Models that are compressed already stay so."""
        together([*self._undos, *self._waiting.values()])()

    def why_idle(self) -> str | None:
        seen = self._seen
        if self._dropit and not seen["dropit"]:
            return "no optimizer was made for a torch.nn.Module, so nothing was compressed"
        if seen["hook"] or (self._dropit and not self._spec):
            return None
        if seen["forward"]:
            return "no torch optimizer held the model's parameters, so nothing was compressed"
        if seen["model"]:
            return "the script never trained its model, so nothing was compressed"
        if not self._spec:
            return "--state needs --compression or a hook of slimgrad's, so nothing was compressed"
        if self._meshes.stays_stock:
            return None
        others = (f"python -m {r}" for engine, r in _OTHER_RUNNERS.items() if engine in sys.modules)
        return (
            "the script made no DistributedDataParallel model and did not call fully_shard, so "
            "nothing was compressed" + "".join(f". Perhaps it needs {other}" for other in others)
        )

    def _on_optimizer(self, stock: Stock, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        self._optimizers = [each for each in self._optimizers if each() is not None]
        self._optimizers.append(weakref.ref(optimizer))
        if self._dropit:
            self._seen["dropit"] |= drop_in_models_of(optimizer, self._dropit, _is_first())

    def _on_ddp(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        with self._own_hooks():  # Options that bring one are refused later, by name.
            stock(*args, **kwargs)
        self._seen["model"] = True
        self._waiting[args[0]] = lambda: None

    def _on_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Lightning's first pass runs in a closure. Attached there, it would get no common norm."""
        for model in list(self._waiting) if has_closure else ():
            if holds_any(optimizer, set(model.parameters())):
                is_ddp = isinstance(model, DistributedDataParallel)
                self._attach(model, ddp.register_ddp_hook if is_ddp else fsdp.register_fsdp_hook)

    @contextmanager
    def _own_hooks(self) -> Iterator[None]:
        self._registering = True
        try:
            yield
        finally:
            self._registering = False

    def _on_ddp_forward(self, stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._attach(model, ddp.register_ddp_hook)
        return stock(model, *args, **kwargs)

    def _on_comm_hook(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        if not self._registering:
            raise ConfigError(_OWN_HOOK)
        stock(*args, **kwargs)

    def _on_fully_shard(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        mesh = self._meshes.in_place_of(kwargs.get("mesh"))
        result = stock(*args, **kwargs | {"mesh": mesh})
        if self._meshes.stays_stock:
            return result
        self._seen["model"] = True
        for model in result if isinstance(result, list) else [result]:
            self._stop_waiting(model)  # Only the outermost is the model.
            attach = partial(self._attach_sharded, weakref.ref(model))
            self._waiting[model] = before_forward(model, attach)
        return result

    def _attach_sharded(self, model: Callable[[], Any]) -> None:
        self._attach(model(), fsdp.register_fsdp_hook)

    def _stop_waiting(self, model: torch.nn.Module) -> None:
        for module in model.modules():
            self._waiting.pop(module, lambda: None)()

    @torch.compiler.disable
    def _attach(self, model: torch.nn.Module, register: Callable[..., Handle]) -> None:
        if model in self._served or not torch.is_grad_enabled():
            return
        self._seen["forward"] = True
        if hasattr(model, "reshard"):  # Or the root may show its gathered parameters.
            model.reshard()  # type: ignore[operator]
        if self._optimizers_of(model):
            gc.collect()  # Ranks must find the same ones.
            if optimizers := self._optimizers_of(model):
                register(model, optimizers, self._spec)

    def _optimizers_of(self, model: torch.nn.Module) -> list[Optimizer]:
        trained = {p for p in model.parameters() if p.requires_grad}
        alive = (each for reference in self._optimizers if (each := reference()) is not None)
        found = [each for each in alive if holds_any(each, trained)]
        return [each for each in found if not any(each in inside(other) for other in found)]

    def _on_hook(self, make: Callable[[Spec], Handle], model: Any, spec: Spec) -> Handle:
        """The script may make one too. The flag's spec then takes the place of its own."""
        if self._spec:
            if spec != self._spec and _is_first():
                log.warning(f"--compression {self._spec} overrides the script's {spec}")
            self._release(set(model.parameters()))
        with self._own_hooks():
            hook = make(self._spec or spec)
        self._seen["hook"] = True
        self._served.add(model)
        self._stop_waiting(model)
        self._attached.append((weakref.ref(hook), weakref.ref(hook._attached())))
        return hook

    def _release(self, parameters: set[torch.nn.Parameter]) -> None:
        """Trainers wrap a model anew for each run, and its optimizer outlives the old wrapper."""
        gc.collect()
        for entry in list(self._attached):
            hook, synchronizer = (reference() for reference in entry)
            assert synchronizer is None or isinstance(synchronizer, Synchronizer)
            if synchronizer is None or any(
                p.held in parameters for p in synchronizer.context.trained
            ):
                self._attached.remove(entry)
                if owner := hook or synchronizer:
                    owner.remove()


def _is_first() -> bool:
    distributed = torch.distributed.is_initialized()
    return (torch.distributed.get_rank() if distributed else int(os.environ.get("RANK", 0))) == 0
