"""A cross-entropy that makes no tensor of its logits' size, forward or backward."""

import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from slimgrad.dropit.call import Call, is_plain
from slimgrad.dropit.head_gradient import (
    Gradient,
    Terms,
    exp_,
    product_behind,
    slices,
    sum_in_place,
    will_run,
)
from slimgrad.dropit.operators import REAL, operator
from slimgrad.dropit.saving import is_batched

LEAST = 1 << 16  # Entries. With fewer, slices would save nothing.
VIEWS = {"view", "reshape", "flatten", "contiguous"}
_LAYOUT = Tensor.device.__get__, Tensor.shape.__get__, Tensor.size, Tensor.dim  # type: ignore[attr-defined]
_snapshots: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


@operator(lambda x, *_: tuple(x.new_empty(x.shape[0], dtype=_wide(x)) for _ in range(3)))
def row_losses(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's loss, its largest logit, and its largest probability."""
    losses, tops, peaks = (logits.new_empty(len(logits), dtype=_wide(logits)) for _ in range(3))
    shares = losses.new_ones(logits.shape[1]) if weight is None else weight
    for rows in slices(*logits.shape):
        x, picked = logits[rows].to(losses.dtype, copy=True), target[rows]
        x -= torch.amax(x, 1, out=tops[rows])[:, None]
        # The loss is linear in the log-probabilities, so their normalizer can be added afterwards.
        loss = functional.nll_loss(x, picked, weight, ignore_index=ignored, reduction="none")
        share = shares[picked.where(picked != ignored, 0)]
        if smoothing:
            loss = (1 - smoothing) * loss - smoothing * (x * shares).mean(1)
            share = (1 - smoothing) * share + smoothing * shares.mean()
        total = exp_(x).sum(1)
        losses[rows], peaks[rows] = (
            (loss + share * total.log()).where(picked != ignored, 0),
            1 / total,
        )
    return losses, tops, peaks


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, weight: Any, *settings: Any) -> Tensor:
        losses, tops, peaks = row_losses(logits.detach(), target, weight, *settings[:2])
        ctx.ignored, ctx.smoothing, ctx.product = settings
        ctx.save_for_backward(logits, target, weight, tops, peaks)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        logits, target, weight, tops, peaks = ctx.saved_tensors
        counted, classes = target != ctx.ignored, logits.shape[1]
        upstream, target = upstream.where(counted, 0), target.where(counted, 0)
        hit = upstream * (1 - ctx.smoothing) * (1 if weight is None else weight[target])
        even = upstream * (ctx.smoothing / classes)
        weight = tops.new_ones(classes) if weight is None else weight
        total = hit + even * weight.sum()
        if torch.is_grad_enabled() or is_batched(upstream):  # Only torch's operators serve these.
            gradient = logits.softmax(1, dtype=tops.dtype) * total[:, None] - even.outer(weight)
            gradient = gradient.scatter_add(1, target[:, None], -hit[:, None]).to(logits.dtype)
        else:
            smooth = even if ctx.smoothing else None
            factors = tops, total * peaks, target, hit, smooth, weight
            terms = Terms(logits.detach(), *factors, logits.dtype)
            lazy = ctx.product is not None and will_run(ctx.product)
            gradient = Gradient.of(terms) if lazy else terms.whole()
        return gradient, None, None, None, None, None


class _Snapshot(torch.autograd.Function):
    """The same memory, which is copied only if the script writes into its logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        storage = logits.untyped_storage()
        if not storage.resizable():  # NumPy has the address, and can write there unseen.
            return logits.clone()
        snapshot = torch._lazy_clone(logits)
        # A write moves the logits, so whoever else has their old address needs it to stay valid.
        if not (logits if logits._base is None else logits._base).is_leaf:
            _snapshots.setdefault(storage, snapshot)
        return snapshot.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Loss(NamedTuple):
    """The arguments of a cross-entropy."""

    x: Any
    target: Any
    weight: Any
    reduction: str
    ignored: int
    smoothing: float

    def is_sliceable(self) -> bool:
        """Anything else, wrong arguments too, is left to torch."""
        x, target, weight = self[:3]
        if not (is_plain(x) and x.requires_grad and x.dim() > 1 and x.numel() >= LEAST):
            return False
        if weight is not None and not (is_plain(weight) and not weight.requires_grad):
            return False
        return (
            isinstance(target, Tensor)
            and target.dtype is torch.int64
            and target.shape == (x.shape[0], *x.shape[2:])
            and (weight is None or weight.shape == x.shape[1:2])
            and x.movedim(1, -1).is_contiguous()
            and self.reduction in ("none", "sum", "mean")
            and 0 <= self.smoothing <= 1
        )

    def sliced(self, widened: bool = False) -> Tensor:
        x, target, weight, reduction, ignored, smoothing = self
        logits = x if x.dim() == 2 else x.movedim(1, -1).view(-1, x.shape[1])
        dtype = _wide(x) if widened or torch.is_autocast_enabled(x.device.type) else x.dtype
        weight = weight if weight is None else weight.to(_wide(x))
        if product := product_behind(logits):
            sum_in_place(product)
        settings = ignored, float(smoothing), product
        logits = _Snapshot.apply(logits) if type(x) in REAL else logits
        losses = _Losses.apply(logits, target.reshape(-1), weight, *settings)
        if reduction == "none":
            return losses.view(target.shape).to(dtype)
        if reduction == "sum":
            return losses.sum().to(dtype)
        counted = target != ignored
        counts = counted if weight is None else weight[target.where(counted, 0)] * counted
        return (losses.sum() / counts.sum()).to(dtype)


def cross_entropy(call: Call, widened: bool = False) -> Any:
    """With `widened`, the logits stand for their fp32 copy."""
    x, target = call.leading("input", "target")
    names = "weight", "reduction", "ignore_index", "label_smoothing"
    loss = Loss(x, target, *(call.kwargs[name] for name in names))
    if call.kwargs["size_average"] is call.kwargs["reduce"] is None and loss.is_sliceable():
        return loss.sliced(widened)
    return call.function(x.float() if widened else x, *call.args[1:], **call.kwargs)


class Upcasts:
    """Leaves out ``logits.float()`` where the copy would go only into a cross-entropy.

    An alias stands for the copy. Any other call that takes it gets a real one.
    """

    def __init__(self) -> None:
        self.pending: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def defer(self, x: Tensor) -> Tensor:
        if not (is_plain(x) and x.element_size() < 4):
            return x.float()
        return self._mark(x.view_as(x))

    def take(self, call: Call, otherwise: Callable[[Call], Any]) -> Any:
        name = getattr(call.function, "__name__", "")
        if call.args and id(call.args[0]) in self.pending:
            if call.function is functional.cross_entropy:
                return cross_entropy(call, widened=True)
            if call.function in _LAYOUT:
                return call.run()
            if name in VIEWS and not any(isinstance(x, torch.dtype) for x in call.args):
                return self._mark(call.run())
        call.args, call.kwargs = tree_map_only(Tensor, self._real, (call.args, call.kwargs))
        return otherwise(call)

    def _mark(self, x: Tensor) -> Tensor:
        self.pending[id(x)] = x
        return x

    def _real(self, x: Tensor) -> Tensor:
        return x.float() if id(x) in self.pending else x


def is_in_a_library_loss() -> bool:
    """Hugging Face's loss functions return only the loss, so an alias cannot get out of them."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(("slimgrad.", "torch.")) and frame.f_back:
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__") == "transformers.loss.loss_utils")
