"""What autograd's graph says about where a tensor comes from."""

import sys
import weakref
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from slimgrad.dropit.internals import TRACED, running_node
from slimgrad.logs import log

_TENSORS = {torch.Tensor, *TRACED}
_LEAF = "AccumulateGrad"
# The starts of nodes' names.
_LAYOUT = ("ToCopy", "Clone", "Alias", "View", "UnsafeView", "Reshape", "Expand", "Permute", "TB")
_LAYOUT_TOO = "Transpose", "Squeeze", "Unsqueeze", "Slice", "Select", "Split", "Unbind", "Flip"
_LAYERS = ("Mm", "Addmm", "Bmm", "Convolution", "Embedding", "ScaledDot", "FusedRms")
_NORMS = ("NativeLayerNorm", "NativeGroupNorm", "NativeBatchNorm", "CudnnBatchNorm", "BatchNorm")
_ACTIVATIONS = ("Gelu", "Silu", "Mish", "Hardswish", "Hardtanh", "Relu", "Tanh", "Sigmoid")
_KINDS = {
    "layout": (*_LAYOUT, *_LAYOUT_TOO),
    "layer": (*_LAYERS, *_NORMS, *_ACTIVATIONS),
    "sum": ("AddB", "Cat", "Stack"),
    "product": ("MulB", "NativeDropout"),
    "leaf": (_LEAF,),
}
_SHOWN = "slimgrad: a gradient upstream is for the script to read"
_PIPELINES = "deepspeed.runtime.pipe", "torch.distributed.pipelining"
_ADAPTERS_HOOK = "make_inputs_require_grad"  # In Transformers, PEFT and TRL.

_traced_weights: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Storages.
_activations = WeakIdKeyDictionary()


def has_storage(x: object) -> bool:
    return type(x) in _TENSORS and x.layout is torch.strided  # type: ignore[attr-defined]


def _kind(node: Any) -> str:
    if isinstance(node, BackwardCFunction):  # Such as the layers of ZeRO and bitsandbytes.
        return "layer"
    return _kind_named(type(node).__name__)


@cache
def _kind_named(name: str) -> str:
    return next((kind for kind, starts in _KINDS.items() if name.startswith(starts)), "")


def note_weight(x: Any) -> None:
    """A compiler traces with stand-ins, which are no Parameters."""
    if type(x) in TRACED:
        _traced_weights.add(x.untyped_storage())


def _is_parameter(x: torch.Tensor) -> bool:
    if type(x) in TRACED:
        return x.untyped_storage() in _traced_weights
    return type(x) is not torch.Tensor and isinstance(x, torch.nn.Parameter)


def is_weight(x: torch.Tensor, or_computed: bool = False) -> bool:
    """A parameter, or a view or a cast of one. With `or_computed`, also such as ``1 + weight``."""
    if _is_parameter(x if x._base is None else x._base):
        return True
    return _leads_to_weights(x.grad_fn, or_computed, 5)


def _leads_to_weights(node: Any, or_computed: bool, depth: int) -> bool:
    if node is None or not depth:
        return False
    if (kind := _kind(node)) == "leaf":
        return _is_parameter(node.variable)
    if kind != "layout" and (not or_computed or kind == "layer"):
        return False
    return all(_leads_to_weights(n, or_computed, depth - 1) for n, _ in node.next_functions if n)


def is_features(x: torch.Tensor) -> bool:
    """Say whether it is made of layers' outputs alone, with no mask such as -1e9 among them."""
    return _leads_to_layers(x.grad_fn, 8)


def _leads_to_layers(node: Any, depth: int) -> bool:
    if node is None or not depth or not (kind := _kind(node)):
        return False
    if kind in ("layer", "leaf"):
        return True
    edges = (n for n, _ in node.next_functions if n or kind == "sum")
    return all(_leads_to_layers(n, depth - 1) for n in edges)


def nearest(node: Any, count: int) -> Iterator[Any]:
    """Yield a node and those upstream of it, the nearest first."""
    nodes = [node]
    for at in range(count):
        if at < len(nodes) and nodes[at] is not None:
            yield nodes[at]
            nodes += [n for n, _ in nodes[at].next_functions if n]


def note_output(module: torch.nn.Module, x: torch.Tensor) -> None:
    """Adapters make a frozen embedding's output require a gradient."""
    for hook in module._forward_hooks.values():
        if getattr(hook, "__name__", "").startswith(_ADAPTERS_HOOK):
            note_activation(x)


def note_activation(x: torch.Tensor) -> None:
    """Say that if this becomes a leaf, nobody reads its gradient."""
    _activations[x] = True


def _node_of(x: torch.Tensor) -> Any:
    if x.grad_fn:
        return x.grad_fn
    with torch.enable_grad():
        return get_gradient_edge(x).node


def note_shown(x: torch.Tensor) -> None:
    if x.requires_grad:
        _activations.pop(x, None)
        _node_of(x).metadata[_SHOWN] = True


def shows_gradient(x: torch.Tensor) -> bool:
    """Say whether it depends on data that requires a gradient: that can only be for reading."""
    nodes, seen = [_node_of(x)], []
    while nodes:
        notes = (node := nodes.pop()).metadata
        if (shown := notes.get(_SHOWN)) is None:
            notes[_SHOWN] = False
            seen.append(notes)
            if not (edges := node.next_functions):
                shown = hasattr(node, "variable") and _is_data(node.variable)
            for upstream, _ in edges:
                if upstream is not None:
                    nodes.append(upstream)
        if shown:
            for notes in seen:
                del notes[_SHOWN]
            note_shown(x)
            return True
    return False


def any_shows_gradient(operands: Iterable[object]) -> bool:
    return any(type(x) is torch.Tensor and x.requires_grad and shows_gradient(x) for x in operands)


def _is_data(leaf: torch.Tensor) -> bool:
    if _is_parameter(leaf) or leaf in _activations:
        return False
    if running_node() is None:  # Reentrant checkpointing makes leaves of its inputs, in backward.
        if _is_in_a_pipeline():
            return False
        _announce()
    return True


def _is_in_a_pipeline() -> bool:
    """There a stage's input is a leaf, whose gradient trains the stages before it."""
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_PIPELINES):
        frame = frame.f_back
    return frame is not None


@cache
def _announce() -> None:
    log.warning(
        "an input of the model requires a gradient, so DropIT rounds nothing that depends on it, "
        "and saves less memory. If that input is trained, make it an nn.Parameter."
    )
