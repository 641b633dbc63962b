"""What autograd's graph says about where a tensor comes from."""

import sys
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from slimgrad.dropit.internals import TRACED, running_node
from slimgrad.logs import log

_TENSORS = {Tensor, *TRACED}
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
    "leaf": ("AccumulateGrad",),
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


def _is_parameter(x: Tensor) -> bool:
    if type(x) in TRACED:
        return x.untyped_storage() in _traced_weights
    return type(x) is not Tensor and isinstance(x, Parameter)


def is_weight(x: Tensor, or_computed: bool = False) -> bool:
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


def is_features(x: Tensor) -> bool:
    """Say whether it is made of layers' outputs alone, with no mask such as -1e9 among them."""
    return _leads_to_layers(x.grad_fn, 8)


def _leads_to_layers(node: Any, depth: int) -> bool:
    if node is None or not depth or not (kind := _kind(node)):
        return False
    if kind in ("layer", "leaf"):
        return True
    edges = (n for n, _ in node.next_functions if n or kind == "sum")
    return all(_leads_to_layers(n, depth - 1) for n in edges)


def nearest(node: Any, count: int) -> list[Any]:
    """Return a node and those upstream of it, the nearest first."""
    nodes = [node] if node else []
    for each in nodes:
        if len(nodes) >= count:
            break
        for upstream, _ in each.next_functions:
            if upstream:
                nodes.append(upstream)
    return nodes[:count]


def note_output(module: torch.nn.Module, x: Tensor) -> None:
    """Adapters make a frozen embedding's output require a gradient."""
    for hook in module._forward_hooks.values():
        if getattr(hook, "__name__", "").startswith(_ADAPTERS_HOOK):
            note_activation(x)


def note_activation(x: Tensor) -> None:
    """Say that if this becomes a leaf, nobody reads its gradient."""
    _activations[x] = True


def _node_of(x: Tensor) -> Any:
    if node := x.grad_fn:
        return node
    with torch.enable_grad():
        return get_gradient_edge(x).node


def note_shown(x: Tensor) -> None:
    if x.requires_grad:
        _activations.pop(x, None)
        _node_of(x).metadata[_SHOWN] = True


def shows_gradient(*operands: Any) -> bool:
    """Say whether one depends on data that requires a gradient: that can only be for reading."""
    for x in operands:
        if type(x) is Tensor and x.requires_grad and _leads_to_data(_node_of(x)):
            note_shown(x)
            return True
    return False


def _leads_to_data(start: Any) -> bool:
    """Each node keeps the answer, so that a pass visits it once."""
    nodes = [start]
    for node in nodes:
        notes = node.metadata
        if (shown := notes.get(_SHOWN)) is None:
            notes[_SHOWN] = False
            edges = node.next_functions
            for upstream, _ in edges:
                if upstream:
                    nodes.append(upstream)
            shown = not edges and _is_data(getattr(node, "variable", None))
        if shown:
            for visited in nodes:  # Some were noted too soon.
                if visited.metadata.get(_SHOWN) is False:
                    del visited.metadata[_SHOWN]
            return True
    return False


def _is_data(leaf: Tensor | None) -> bool:
    if leaf is None or _is_parameter(leaf) or leaf in _activations:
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
