"""Giving each rank's local gradient the norm of the mean, for as long as the script looks at it.

The script then clips, logs and skips as in dense training. The optimizer gets the rank's own
gradient back, times whatever the script has scaled it by.
"""

from collections.abc import Collection, Mapping

import torch
from torch.optim import Optimizer

from slimgrad.drivers.driver import Context
from slimgrad.drivers.summary import Summary
from slimgrad.kernels.copies import copy_each
from slimgrad.kernels.readback import Readback
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.scaling import scale
from slimgrad.layout.shards import ParameterShard

_HALF_RANGE = 2.0**10  # Of the factor, beyond which fp16 would lose the gradient.


class CommonNorm:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._scaled: list[Parameter] = []
        self._probes: dict[Parameter, torch.Tensor] = {}
        self._findings: list[Readback] = []

    @torch.no_grad()
    def scale(
        self, gradients: Mapping[Parameter, torch.Tensor], summary: Summary, probe: bool
    ) -> None:
        """With `probe`, `restore` will look at what the script has done to them."""
        tensors = list(gradients.values())
        types = {tensor.dtype for tensor in tensors}
        factor, is_zero = summary.factor, summary.factor.isinf()
        factor = factor.where((factor > 1e-30) & (factor < 1e30), 1)
        if torch.half in types:
            factor = factor.clamp(1 / _HALF_RANGE, _HALF_RANGE)
        for dtype in sorted(types | {torch.float32}, key=lambda t: torch.finfo(t).eps):
            factor = factor.to(dtype)  # So that it is the same number in all of them.
        self._factor, self._scaled = factor.float(), list(gradients)
        scale(tensors, self._factor)
        self._stand_in(tensors, summary.norm, is_zero)
        if halves := [tensor for tensor in tensors if tensor.dtype is torch.half]:
            torch._foreach_clamp_max_(halves, most := torch.finfo(torch.half).max)
            torch._foreach_clamp_min_(halves, -most)
        probed = gradients.items() if probe and not self._context.has_masters else ()
        probes = {p: _probe(tensor) for p, tensor in probed if tensor.numel() > 2}
        self._probes = {p: torch.empty_like(probe) for p, probe in probes.items()}
        copy_each([*self._probes.values()], [*probes.values()])

    def _stand_in(
        self, tensors: list[torch.Tensor], norm: torch.Tensor, is_zero: torch.Tensor
    ) -> None:
        """A gradient of zero shows the norm in one entry, which a factor of inf takes out again."""
        nodes = self._context.engine.nodes
        entry = (norm / (nodes.inside.size if nodes else 1) ** 0.5).where(is_zero, 0)
        if (last := next((t for t in reversed(tensors) if t.numel()), None)) is not None:
            last[(0,) * last.dim()].add_(entry.to(last.device))
        self._factor = self._factor.masked_fill(is_zero, torch.inf)

    @property
    def is_applied(self) -> bool:
        return bool(self._scaled)

    def forget(self, held: Collection[torch.Tensor] | None = None) -> list[Parameter]:
        """The gradients of these tensors, or of all, are gone. Return those that were scaled."""
        gone = [p for p in self._scaled if held is None or p.held in held]
        self._scaled = [p for p in self._scaled if held is not None and p.held not in held]
        return gone

    @torch.no_grad()
    def restore(self, held: Collection[torch.Tensor] | None = None) -> None:
        """Undo the scaling, for these tensors or for all."""
        found = {p: g for p in self.forget(held) if (g := _gradient_of(p)) is not None}
        if probed := [p for p in found if p in self._probes and not found[p].is_sparse]:
            pairs = [(self._probes[p], _probe(found[p])) for p in probed]
            self._findings.append(Readback(_was_added_to(pairs)))
        if found:
            scale(
                (g._values() if g.is_sparse else g for g in found.values()),
                self._factor,
                divide=True,
            )

    def saw_addition(self) -> bool:
        """Say, once, if the script has added to what was scaled. It may wait for the device."""
        findings, self._findings = self._findings, []
        if added := any(finding.get() for finding in findings):
            self._context.everyone.log.warning(
                "the script adds to its gradients before the step, so from now on each rank's "
                "keeps its own norm. If the script also clips or skips by the norm, use "
                "auto:common_gradients=true, or move the added term into the loss."
            )
        return added

    @torch.no_grad()
    def restore_copies(self, optimizer: Optimizer) -> None:
        """The engine has copied the gradients to the master weights that are about to step."""
        groups = optimizer.param_groups
        if not self._context.engine.steps_in_parts:
            groups = [groups[index or 0] for index in {p.group for p in self.forget()}]
        elif not self._scaled:
            return
        masters = (master for group in groups for master in group["params"])
        scale((m.grad for m in masters if m.grad is not None), self._factor, divide=True)


def _gradient_of(p: Parameter) -> torch.Tensor | None:
    gradient = (
        p.gradient
        if isinstance(p, ParameterShard)
        else (p.held if p.model is None else p.model).grad
    )
    return gradient.data if gradient is not None and gradient.requires_grad else gradient


def _probe(tensor: torch.Tensor) -> torch.Tensor:
    """Neighbours, so that a factor for each row is the same for all three."""
    return tensor.reshape(-1)[:3]


def _was_added_to(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """Scaling, masking and clamping all leave two of any three entries alike in ratio or size."""
    device = pairs[0][0].device
    given, now = (
        torch.stack([t.to(device) for t in ts]).double() for ts in zip(*pairs, strict=True)
    )
    kind = max((torch.finfo(tensor.dtype) for tensor, _ in pairs), key=lambda kind: kind.eps)

    def differ(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a - b).abs() > 4 * kind.eps * (a.abs() + b.abs())

    ratios = differ(now * given.roll(1, 1), given * now.roll(1, 1))
    sizes = differ(now.abs(), now.abs().roll(1, 1)) & (now.abs() > kind.tiny)
    return (ratios & sizes).all(1).any()
