"""Exact tensors for a backward pass that is not for training, from a second forward pass.

A rounded tensor serves only a parameter's gradient that is not differentiated again. Mostly the
forward pass shows in time that more is wanted: see `ancestry.shows_gradient`. This is for the rest.
"""

import operator
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_unflatten

from slimgrad.dropit import ancestry, internals
from slimgrad.dropit.saving import Slot
from slimgrad.dropit.stored import Stored

ADVICE = (
    "This backward pass has create_graph=True, or asks for no parameter's gradient, so it needs "
    "the exact activations, which DropIT has rounded. {} Give the model an input that requires a "
    'gradient, which keeps the pass exact, or use other_layers="lossless".'
)
_SMALL_BUFFER = 1 << 16  # Entries. Larger ones are masks and tables, which a pass does not change.
_TOLERANCE = 0.05  # Kernels that add in no fixed order move a few entries to the next level.
_RUNNING_STATISTICS = nn.modules.batchnorm._NormBase  # A training pass does not read them.
ATTENTION = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}

# Calls a module as the outermost of a pass, whose rounded slots go to the recorder.
Runner = Callable[[nn.Module, "Recorder", Any, Any], None]


def is_for_training() -> bool:
    if torch.is_grad_enabled() and internals.running_node() is not None:
        return False
    if internals.fills_every_gradient():
        return True
    nodes, seen = [internals.running_node()], set()
    while nodes:
        node = nodes.pop()
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            return True
        fresh = {n for n, _ in node.next_functions if n and n not in seen}
        seen |= fresh
        nodes += filter(internals.will_run, fresh)
    return False


class Complete(Exception):
    """Ends the second forward pass, once it has come as far as the first."""


class Recorder:
    """Keeps the exact tensor of each rounded slot."""

    def __init__(self, wanted: int) -> None:
        self.found: list[tuple[torch.Tensor, Stored]] = []
        self._wanted = wanted

    def note(self, slot: Slot) -> None:
        assert slot.form
        slot.replay, slot.number = self, len(self.found)
        self.found.append((slot.tensor.detach(), slot.form))

    def exact(self, slot: Slot) -> torch.Tensor:
        return self.found[slot.number][0]

    def stop_if_complete(self) -> None:
        if len(self.found) >= self._wanted:
            raise Complete


class Replay:
    """What it takes to run a forward pass again.

    The pass's graph holds this. So it must not hold what may come to hold that graph: a module, an
    argument such as a cache, or a tensor that is changed in place.
    """

    def __init__(self, run: Runner, modules: Sequence[nn.Module], args: Any, kwargs: Any) -> None:
        leaves, self._structure = tree_flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        for x in tensors:
            if x.retains_grad:
                ancestry.note_shown(x)
        # A layer that the script calls by itself would save nothing if its input were held.
        self._run, self._leaves = run, [_reference(x, len(modules) == 1) for x in leaves]
        self._modules = [*map(weakref.ref, modules)]
        self._modes = [module.training for module in modules]
        self._parameters = [x for module in modules for x in module._parameters.values()]
        self._buffers = {id(module): _buffers(module) for module in modules if module._buffers}
        devices = {x.device for x in (*tensors, *islice(modules[0].parameters(), 1))}
        self._random = _Random(gpus := [device for device in devices if device.type == "cuda"])
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")[: 1 + bool(gpus)]
        ]
        self._attention = [kernel for kernel, is_allowed in ATTENTION.items() if is_allowed()]
        self._count, self._verdict = 0, (-1, True)
        self._found: dict[int, tuple[torch.Tensor, Stored]] = {}

    def note(self, slot: Slot) -> None:
        slot.replay, slot.number = self, self._count
        self._count += 1

    def exact(self, slot: Slot) -> torch.Tensor | None:
        if self._verdict[0] != (current := internals.backward_pass()):
            self._verdict = current, is_for_training()
        if self._verdict[1]:
            return None
        if slot.number not in self._found:
            self._found = dict(enumerate(self._again()))
        tensor, form = self._found.pop(slot.number)
        with torch.no_grad():
            first, second = slot.restore().float().flatten(), form.restore().float().flatten()
            if first.shape != second.shape or (first - second).norm() > _TOLERANCE * first.norm():
                raise RuntimeError(ADVICE.format("A second forward pass gave other values."))
        return tensor

    def _again(self) -> list[tuple[torch.Tensor, Stored]]:
        recorder = Recorder(self._count)
        try:
            modules: list[Any] = [_alive(module, "model") for module in self._modules]
            with self._as_before(modules), suppress(Complete):
                given = tree_unflatten([x() for x in self._leaves], self._structure)
                self._run(modules[0], recorder, *given)
        except Exception as error:
            raise RuntimeError(ADVICE.format(f"A second forward pass failed: {error}")) from error
        if len(recorder.found) < self._count:
            raise RuntimeError(ADVICE.format("A second forward pass took another path."))
        return recorder.found

    @contextmanager
    def _as_before(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """The modules get copies of their tables, so that the second pass leaves no trace."""
        with ExitStack() as stack:
            parameters = iter(self._parameters)
            for module, training in zip(modules, self._modes, strict=True):
                stack.callback(_reset, vars(module), vars(module).copy())
                buffers = module._buffers | self._buffers.get(id(module), {})
                copies = {k: x.clone() if _is_small(x) else x for k, x in buffers.items()}
                vars(module).update(training=training, _buffers=copies)
                # They differ after a functional call. ZeRO's own table must otherwise stay.
                before = {name: next(parameters) for name in module._parameters}
                if any(map(operator.is_not, before.values(), module._parameters.values())):
                    module._parameters = before
            stack.callback(_Random(self._random.gpus).restore)
            self._random.restore()
            for settings in self._autocast:
                stack.enter_context(torch.autocast(*settings))
            stack.enter_context(sdpa_kernel(self._attention))
            # A checkpoint around the running backward pass must not count these tensors.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_detached, _detached))
            stack.enter_context(torch.enable_grad())
            yield


class _Random:
    def __init__(self, gpus: Sequence[torch.device]) -> None:
        self._states = torch.get_rng_state(), random.getstate(), np.random.get_state()
        self.gpus, self._on_gpus = gpus, [*map(torch.cuda.get_rng_state, gpus)]

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        random.setstate(self._states[1])
        np.random.set_state(self._states[2])
        for state, gpu in zip(self._on_gpus, self.gpus, strict=True):
            torch.cuda.set_rng_state(state, gpu)


class _Keep(torch.autograd.Function):
    """Under hooks, autograd keeps a tensor's entries and its node apart, and joins them anew."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return x.new_empty(0)


def _reference(x: Any, lets_activations_go: bool) -> Callable[[], object]:
    if not isinstance(x, torch.Tensor):
        is_weak = hasattr(x, "__weakref__") and not callable(x)
    elif not (is_weak := lets_activations_go and x.grad_fn is not None):
        if x.grad_fn is None:
            return (lambda: x) if x.requires_grad else x.detach().detach
        with torch.autograd.graph.saved_tensors_hooks(_detached, _detached):
            kept = _Keep.apply(x)
        return lambda: kept.grad_fn.saved_tensors[0]
    return partial(_alive, weakref.ref(x), type(x).__name__) if is_weak else lambda: x


def _alive(reference: Callable[[], object], name: str) -> object:
    if (x := reference()) is None:
        raise RuntimeError(f"the script no longer holds that call's {name}.")
    return x


def _is_small(x: Any) -> TypeGuard[torch.Tensor]:
    return x is not None and not nn.parameter.is_lazy(x) and x.numel() <= _SMALL_BUFFER


def _buffers(module: nn.Module) -> dict[str, Any]:
    """A pass may change what it reads, as spectral norm does."""
    if isinstance(module, _RUNNING_STATISTICS):
        return {}
    return {k: x.detach().clone() for k, x in module._buffers.items() if _is_small(x)}


def _reset(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)


def _detached(x: torch.Tensor) -> torch.Tensor:
    return x.detach()
