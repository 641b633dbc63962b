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
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from slimgrad.config.settings import Spec
from slimgrad.errors import ConfigError
from slimgrad.integrations import ddp, fsdp
from slimgrad.integrations.frameworks import FSDP1, UNWRAPPED, is_trained
from slimgrad.integrations.fsdp_seam import groups_in, is_replicated, is_sharded, reshard
from slimgrad.integrations.fsdp_splitting import Splitting, was_split
from slimgrad.integrations.handle import Handle
from slimgrad.logs import log
from slimgrad.optimizer.ensemble import holds_any, inside, listed_in
from slimgrad.optimizer.hooks import before_any_step
from slimgrad.patching import Around, Undo, before_forward, intercept, replace, together
from slimgrad.runners.activations import drop_in_models_of
from slimgrad.runners.command import Flags
from slimgrad.runners.meshes import OneModel, make_one_model, shards_in_a_node
from slimgrad.synchronizer import Synchronizer

Stock = Callable[..., Any]

_OWN_HOOK = (
    "the script registers a communication hook of its own, and DDP takes only one. Take it out of "
    "the script, or run without --compression."
)
_ONE_NODE = (
    "FSDP shards over one node, so nothing is compressed. Between hosts it must be FSDP that "
    "shards or replicates, and no other parallelism. To form nodes on one host, add node_size=N to "
    "the spec."
)
_UNWRAPPED = f". Wrap the model that it trains in one of them. {UNWRAPPED}"
_OTHER_RUNNERS = {
    "deepspeed": ". If it trains under DeepSpeed, it needs python -m ds_plugins",
    "horovod.torch": ". If it trains under Horovod, it needs python -m hvd_compress",
}


class Discovery:
    def __init__(self, flags: Flags) -> None:
        self._spec, self._dropit = flags.compression, flags.dropit
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._served: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._waiting: weakref.WeakKeyDictionary[torch.nn.Module, Undo] = (
            weakref.WeakKeyDictionary()
        )
        self._attached: list[tuple[weakref.ref[Handle], weakref.ref[Synchronizer]]] = []
        self._seen = dict.fromkeys(("model", "forward", "hook", "dropit", "one node"), False)
        self._started: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # Sharded models.
        self._registering = False
        self._undos = undos = [intercept(Optimizer, "__init__", self._on_optimizer)]
        undos.append(replace(Handle, "maker", self._on_hook))
        if not self._spec:
            return
        self._splitting = Splitting(partial(shards_in_a_node, self._spec), self._on_fully_shard)
        undos.append(self._splitting.install())
        undos.append(intercept(FullyShardedDataParallel, "forward", _on_fsdp1_forward))
        undos.append(before_any_step(self._on_step))
        on_ddp: dict[str, Around] = {"__init__": self._on_ddp, "_pre_forward": self._on_ddp_forward}
        for name in "register_comm_hook", "_register_builtin_comm_hook":
            on_ddp[name] = self._on_comm_hook
        undos += (intercept(DistributedDataParallel, *each) for each in on_ddp.items())

    def remove(self) -> None:
        """Models that are compressed already stay so."""
        together([*self._undos, *self._waiting.values()])()

    def why_idle(self) -> str | None:
        seen = self._seen
        if self._dropit and not seen["dropit"]:
            return "no optimizer was made for a torch.nn.Module, so nothing was compressed"
        if seen["hook"] or seen["one node"] or (self._dropit and not self._spec):
            return None
        if seen["forward"]:
            return "no torch optimizer held the model's parameters, so nothing was compressed"
        if seen["model"]:
            return (
                "the script has not trained its model through the wrapper, so nothing was "
                "compressed. Call what DistributedDataParallel or fully_shard returned"
            )
        if not self._spec:
            return "--state needs --compression or a hook of slimgrad's, so nothing was compressed"
        others = (r for engine, r in _OTHER_RUNNERS.items() if engine in sys.modules)
        return (
            "the script made no DistributedDataParallel model and did not call fully_shard, so "
            f"nothing was compressed{_UNWRAPPED * bool(self._optimizers)}" + "".join(others)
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
                self._attach(model)

    @contextmanager
    def _own_hooks(self) -> Iterator[None]:
        self._registering = True
        try:
            yield
        finally:
            self._registering = False

    def _on_ddp_forward(self, stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._attach(model)
        return stock(model, *args, **kwargs)

    def _on_comm_hook(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        if not self._registering:
            raise ConfigError(_OWN_HOOK)
        stock(*args, **kwargs)

    def _on_fully_shard(self, model: torch.nn.Module) -> None:
        self._seen["model"] = True
        self._stop_waiting(model)  # Only the outermost is the model.
        attach = partial(self._on_sharded_forward, weakref.ref(model))
        self._waiting[model] = before_forward(model, attach)

    def _on_sharded_forward(self, reference: Callable[[], Any]) -> None:
        if not any(map(is_replicated, groups_in(model := reference()))):
            self._stop_waiting(model)
            if not self._seen["one node"] and _is_first() and is_trained(model):
                self._seen["one node"] = True
                log.warning(_ONE_NODE)
            return
        self._attach(model)
        if model not in self._served and model not in self._started:  # As for an evaluation.
            self._started.add(model)
            make_one_model(model)

    def _stop_waiting(self, model: torch.nn.Module) -> None:
        for module in model.modules():
            self._waiting.pop(module, lambda: None)()

    @torch.compiler.disable
    def _attach(self, model: Any) -> None:
        if not self._spec or model in self._served or not torch.is_grad_enabled():
            return
        if sharded := is_sharded(model):
            if not any(map(is_replicated, groups_in(model))):
                return
            reshard(model)
        self._seen["forward"] = True
        if self._optimizers_of(model):
            gc.collect()  # Ranks must find the same ones.
            if optimizers := self._optimizers_of(model):
                register = fsdp.register_fsdp_hook if sharded else ddp.register_ddp_hook
                register(model, optimizers, self._spec)

    def _optimizers_of(self, model: torch.nn.Module) -> list[Optimizer]:
        trained = {p for p in model.parameters() if p.requires_grad}
        alive = (each for reference in self._optimizers if (each := reference()) is not None)
        found = [each for each in alive if holds_any(each, trained) and not listed_in(each)]
        return [each for each in found if not any(each in inside(other) for other in found)]

    def _on_hook(self, make: Callable[[Spec], Handle], model: Any, spec: Spec) -> Handle:
        """The script may make one too. The flag's spec then takes the place of its own."""
        if self._spec:
            if spec != self._spec and _is_first():
                log.warning(f"--compression {self._spec} overrides the script's {spec}")
            self._release(set(model.parameters()))
        make_one_model(model)
        with self._own_hooks():
            hook = make(self._spec or spec)
        if any(map(was_split, groups_in(model))):
            hook._attached().step.observers.append(OneModel(hook._attached(), model))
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


def _on_fsdp1_forward(stock: Stock, model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and is_trained(model):
        raise ConfigError(f"{FSDP1} Or run without --compression.")
    return stock(model, *args, **kwargs)


def _is_first() -> bool:
    distributed = torch.distributed.is_initialized()
    return (torch.distributed.get_rank() if distributed else int(os.environ.get("RANK", 0))) == 0
