"""Reducing one step's gradients over the groups of ranks that share each parameter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ds_plugins.support import refuse
from slimgrad.codecs.message import all_finite
from slimgrad.comm.background import beside, reaching
from slimgrad.comm.nodes import apart
from slimgrad.comm.side_channel import over_store
from slimgrad.config.settings import Spec
from slimgrad.drivers.driver import Engine
from slimgrad.drivers.verdict import Verdict
from slimgrad.kernels import readback
from slimgrad.layout.buckets import Parameter
from slimgrad.methods.method import GradientMethod
from slimgrad.synchronizer import Synchronizer
from slimgrad.work.copies import Copies


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter of the model, and how it is reduced."""

    model: torch.Tensor
    core: Parameter  # Its weights are the optimizer's master copy, or a stand-in for the shape.
    experts: str  # The name of its group of experts, or "" if all replicas hold it.
    ranks: Any  # Those that hold the parameter.

    @property
    def name(self) -> str:
        return self.core.name

    @property
    def own_range(self) -> tuple[int, int]:
        assert self.core.owned is not None
        return self.core.owned[dist.get_rank(self.ranks)]


class Reduction:
    """One synchronizer for the shared parameters, and one for each group of experts.

    They commit a step together, on all ranks, or not at all.
    """

    def __init__(
        self,
        spec: Spec,
        engine: Engine,
        optimizer: torch.optim.Optimizer,
        members: Sequence[Member],
        replicas: int,
    ) -> None:
        self.optimizer, self.members, self._replicas = optimizer, members, replicas
        self.trained = [m for m in members if m.model.requires_grad]
        self.synchronizers: dict[str, Synchronizer] = {}
        self.bucket_size, self._over_nodes = spec.bucket_size, engine.nodes is not None
        self._overflowed: torch.Tensor | bool = False
        self._submitted: set[Member] = set()
        self.frozen: list[Member] = []  # In the last reduction.
        self.count = 0  # Reductions since the optimizer's last step.
        self.finite = True  # All of them were.
        for experts, ranks in sorted({m.experts: m.ranks for m in members}.items()):
            if dist.get_world_size(ranks) == 1:
                continue  # Experts that no other rank has.
            device, memory = members[0].model.device, members[0].core.weights.device
            whole = not (engine.sharded or engine.nodes)  # Only then can a rank skip alone.
            transport = reaching(apart(ranks) if whole else ranks, device, memory)
            background, channel = partial(beside, ranks, device), over_store(transport, memory)
            own = replace(
                engine, background=background, side_channel=channel, logs_health=not experts
            )
            made = Synchronizer(spec, transport, optimizer, *self._of(experts), own)
            self.synchronizers[experts], method = made, made.method
            feeds_back = isinstance(method, GradientMethod) and "residual" in method.roles
            if engine.narrow_residual and not feeds_back:
                raise refuse(f"residual=bf16 has no effect on {method.spec.method}. Remove it.")
        self._steps = {experts: made.step for experts, made in self.synchronizers.items()}

    @property
    def node_size(self) -> int:
        return next(iter(self.synchronizers.values())).method.spec.node_size

    @property
    def has_nodes(self) -> bool:
        """An engine's own may be of one rank."""
        return self._over_nodes or self.node_size > 1

    @property
    def _is_verdict_final(self) -> bool:
        """Whether the summary has told it to all ranks, or each skips its local step for itself."""
        whole = self._replicas == dist.get_world_size() and not any(m.experts for m in self.members)
        return whole and not self._steps[""].rewrites_gradients

    def refresh(self) -> None:
        """Take in members that were unfrozen, before a step's first `submit`. None ever leaves."""
        known = set(self.trained)
        if any(m.model.requires_grad and m not in known for m in self.members):
            self.trained = [m for m in self.members if m in known or m.model.requires_grad]
            for experts, synchronizer in self.synchronizers.items():
                synchronizer.regroup(*self._of(experts))

    def absorb(self, member: Member, gradient: torch.Tensor, scale: float) -> bool:
        """Move a gradient into the residual if it can go there, so that it need not be held."""
        step = self._steps.get(member.experts)
        if step is None or not gradient.numel():
            return False
        if readback.runs_ahead(gradient.device):  # A copy costs less than a wait for the device.
            low, high = gradient.aminmax()
            overflowed = ~(torch.maximum(-low, high) < torch.inf)
            self._overflowed = overflowed | self._overflowed
            gradient = gradient.masked_fill(overflowed, 0)
        elif not all_finite(gradient):
            self._overflowed = True
            return True
        step.scale_by(scale)
        return step.absorb(member.name, gradient)

    def submit(
        self, member: Member, gradient: torch.Tensor, scale: float, out: torch.Tensor | None
    ) -> None:
        """Hand over a gradient, at any time before `reduce`. Full buckets leave at once."""
        self._submitted.add(member)
        if step := self._steps.get(member.experts):
            step.scale_by(scale)
            step.submit(member.name, gradient, out)

    def abandon(self) -> None:
        self._submitted.clear()
        for step in self._steps.values():
            step.abandon()

    def reduce(
        self,
        gradients: Mapping[Member, torch.Tensor],
        scale: float,
        outputs: Mapping[Member, torch.Tensor] | None = None,
    ) -> None:
        """Average the gradients in place, or this rank's ranges of them into `outputs`."""
        verdict, overflowed, self._overflowed = Verdict.FINE, self._overflowed, False
        # A script may also freeze a parameter after the backward pass that is to step it.
        idle = (m for m in gradients if not (m.model.requires_grad or m in self._submitted))
        self.frozen = [member for member in idle if not gradients[member].any()]
        for synchronizer in self.synchronizers.values():
            synchronizer.context.frozen = [member.name for member in self.frozen]
        for experts in dict.fromkeys([*self._steps, *(member.experts for member in gradients)]):
            for member in reversed([m for m in gradients if m.experts == experts]):
                if member not in self._submitted:
                    self.submit(
                        member, gradients[member], scale, outputs[member] if outputs else None
                    )
            if step := self._steps.get(experts):
                verdict = max(verdict, step.wait(tell=self._over_nodes))
        self._submitted.clear()
        alone = [member for member in gradients if member.experts not in self._steps]
        if overflowed or not all(all_finite(gradients[member]) for member in alone):
            verdict = max(verdict, Verdict.NOT_FINITE)
        # An owner sees only its own slices, and a pipeline stage only its own layers.
        if not (self._over_nodes or self._is_verdict_final):
            flag = torch.tensor([float(verdict)], device=self.members[0].core.weights.device)
            dist.all_reduce(flag, dist.ReduceOp.MAX)
            verdict = Verdict(int(flag))
        if verdict is Verdict.DAMAGED:
            self.abandon()
            verdict.raise_if_damaged()
        finite = verdict is Verdict.FINE
        for step in self._steps.values():
            step.conclude(verdict)
        dropped = any(step.reducer.drops_gradient for step in self._steps.values())
        self.count, self.finite = self.count + 1, self.finite and finite and not dropped

        results = outputs or gradients
        for member in alone:
            if outputs:
                outputs[member].copy_(gradients[member].reshape(-1))
            if not finite:
                results[member].fill_(torch.nan)
        for member in self.frozen if finite else ():  # A residual must not move it.
            results[member].zero_()
        for member in results:
            # An expert has seen the tokens of more ranks than hold a copy of it.
            if member.experts:
                results[member].mul_(dist.get_world_size(member.ranks) / self._replicas)

    def end_step(self) -> None:
        self.count, self.finite = 0, True
        for step in self._steps.values():
            step.end()

    def average(self) -> None:
        for synchronizer in self.synchronizers.values():
            synchronizer.average_parameters()

    def join_moments(self) -> None:
        """A checkpoint holds those of each copy, and a stock run may resume from it."""
        for made in self.synchronizers.values():
            if isinstance(made.context.replica, Copies):
                made.join_moments()

    def _of(self, experts: str) -> tuple[list[Parameter], list[str]]:
        return (
            [m.core for m in self.members if m.experts == experts],
            [m.name for m in self.trained if m.experts == experts],
        )
