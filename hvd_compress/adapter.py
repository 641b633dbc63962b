"""Feeding one wrapped optimizer's gradients to a synchronizer."""

import threading
import weakref
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import horovod.torch as hvd
import torch

from hvd_compress import elastic
from hvd_compress.seam import Wrapper
from hvd_compress.side_channel import over_rendezvous
from hvd_compress.transport import BackgroundTransport, HorovodTransport
from slimgrad.checkpoint.saver import Saver
from slimgrad.comm.nodes import Hosts
from slimgrad.comm.streams import HomeStreams
from slimgrad.comm.transport import Transport
from slimgrad.config.settings import Spec
from slimgrad.drivers.driver import Engine
from slimgrad.errors import ConfigError
from slimgrad.integrations.gradients import own_dense_gradient
from slimgrad.integrations.loss_scale import LossScale
from slimgrad.layout.buckets import Parameter
from slimgrad.synchronizer import Synchronizer

# A process set's ranks build its optimizers in one order, so a count names each the same on all.
_built: Counter[tuple[int, ...]] = Counter()


def check_supported(wrapper: Wrapper) -> None:
    if wrapper.op not in (hvd.Average, hvd.Sum):
        raise ConfigError(
            "compression needs op=hvd.Average or op=hvd.Sum: Adasum, Min, Max and Product "
            "cannot be computed from compressed gradients"
        )


class Adapter:
    """What it does to Horovod, `installed` undoes."""

    def __init__(self, spec: Spec, wrapper: Wrapper, installed: ExitStack) -> None:
        self._wrapper, self._optimizer = wrapper, wrapper.optimizer
        self._names = {weights: name for name, weights in wrapper.named_parameters}
        self._trained: dict[torch.Tensor, str] = {}
        self._sparse_dims: dict[torch.Tensor, int] = {}
        self._unsent: dict[torch.Tensor, str] | None = None  # None between steps.
        self._latest: torch.Tensor | None = None
        self._frozen: set[torch.Tensor] = set()  # In this step. They are left with no gradient.
        # The gradients by parameter, from synchronize() to step().
        self._reduced: list[tuple[torch.Tensor, weakref.ref[Any]]] = []
        self._replaced: list[torch.Tensor] = []  # Gradients that the home stream may still read.
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        process_set = self._optimizer.process_set
        members = tuple(process_set.ranks) if process_set.process_set_id else ()
        _built[members] += 1
        self._prefix = f"slimgrad.{_built[members]}"
        shutdowns = [(hvd, "shutdown"), (hvd.elastic, "shutdown")]
        if elastic.is_on() and (spec.node_size or 1) > 1:
            raise ConfigError(
                f"node_size={spec.node_size} cannot be used with elastic Horovod, where a node can "
                "lose some of its ranks. Leave the key out."
            )
        engine = Engine(
            self._background,
            over_rendezvous(f"{self._prefix}.{process_set.process_set_id}"),
            shutdowns,
            after_update=self._end_step,
            reduces_in_step=True,
            hosts=self._hosts(),
        )
        self.synchronizer = Synchronizer(
            spec, self._transport(), self._optimizer, *self._survey(), engine
        )
        self._step = self.synchronizer.step
        self._elastic = elastic.Follower(self.synchronizer, self._forget_step, self._rejoin)
        stock_can_serve = hvd.size() == 1 or self.synchronizer.method.spec.node_size > 1
        if stock_can_serve and not elastic.is_on() and self.synchronizer.is_alone():
            wrapper.go_dense()
            return
        self._home = HomeStreams(p.device for p in self._names)
        installed.callback(wrapper.take_over(self._on_gradient, self._finish, self._end_step))
        installed.callback(wrapper.before_accumulating(self._before_accumulating))
        self._scale = LossScale(self.synchronizer.optimizers, self._settle)
        installed.callback(self._scale.remove)
        self.synchronizer.attach()
        if elastic.is_on():
            self._elastic.install(installed)

    @property
    def in_backward(self) -> bool:
        """Whether gradients have come that synchronize() has not seen."""
        return self._wrapper.has_new_gradients

    def refresh(self) -> None:
        """Take in parameters that were unfrozen or added. As in Horovod, none ever leaves."""
        self._elastic.catch_up()
        groups = self._optimizer.param_groups
        if any(p.requires_grad and p not in self._trained for g in groups for p in g["params"]):
            self.synchronizer.regroup(*self._survey())

    def _transport(self) -> Transport:
        return HorovodTransport(self._prefix, self._optimizer.process_set)

    def _hosts(self) -> Hosts:
        if elastic.is_on() or hvd.local_size() == hvd.size():
            return Hosts()
        return Hosts.gather(self._transport(), hvd.rank() - hvd.local_rank(), torch.device("cpu"))

    def _background(self) -> AbstractContextManager[Transport]:
        return nullcontext(BackgroundTransport(self._prefix, self._optimizer.process_set))

    def _rejoin(self) -> None:
        Saver(self.synchronizer).resize(self._transport())

    def _forget_step(self) -> None:
        self._unsent = self._latest = None
        self._reduced = []

    def _settle(self) -> None:
        if self._latest is not None:
            self._optimizer.synchronize()

    def _end_step(self) -> None:
        """The reduced gradients were used by the optimizer, or thrown away."""
        self._reduced = []
        self._step.end()

    def _survey(self) -> tuple[list[Parameter], list[str]]:
        for i, group in enumerate(self._optimizer.param_groups):
            for j, weights in enumerate(group["params"]):
                name = self._names.setdefault(weights, f"allreduce.noname.{i}.{j}")
                if weights.requires_grad:
                    self._trained[weights] = name
        parameters = [Parameter(name, p) for p, name in self._names.items()]
        return parameters, list(self._trained.values())

    def _before_accumulating(self, _: object) -> None:
        if self._latest is None:
            with self._lock, self._home.entered():
                self._step.before_accumulating()

    def _on_gradient(self, weights: torch.Tensor) -> None:
        # One gradient behind: while its own hook runs, autograd still holds a gradient's memory,
        # and there is no telling whether the rest of the backward pass reads it too.
        with self._lock, self._home.entered():
            self._scale.see_gradient()
            previous, self._latest = self._latest, weights
            if previous is not None:
                self._submit(previous)

    def _open_step(self) -> dict[torch.Tensor, str]:
        if self._unsent is None:
            self._end_step()
            self.refresh()
            self._unsent = dict(self._trained)
            self._frozen = {p for p in self._trained if not p.requires_grad and p.grad is None}
            self._step.scale_by(self._scale.value)
        return self._unsent

    def _submit(self, weights: torch.Tensor) -> None:
        name = self._open_step().pop(weights)
        given, gradient = weights.grad, own_dense_gradient(weights)
        if given is not None and given is not gradient:
            self._replaced.append(given)
            if given.is_sparse:
                self._sparse_dims[weights] = given.sparse_dim()
        self._step.submit(name, gradient)

    def _finish(self) -> None:
        pairs = self._reduced
        same = pairs and all(p.grad is not None and p.grad is old() for p, old in pairs)
        if same and not self._wrapper.has_new_gradients:
            return  # step() after synchronize(): these gradients are reduced already.
        with self._home.entered():
            self._reduce()
        self._replaced = []

    def _reduce(self) -> None:
        try:
            for weights in list(self._open_step()):
                self._submit(weights)
            self._step.finish()
        finally:
            self._step.abandon()
            self._unsent = self._latest = None
        for weights in self._trained:
            assert weights.grad is not None
            if self._wrapper.op == hvd.Sum:
                weights.grad.mul_(self.synchronizer.meter.size)
            if weights in self._sparse_dims:
                weights.grad = weights.grad.to_sparse(self._sparse_dims[weights])
            if weights in self._frozen:
                weights.grad = None
        self._reduced = [(p, weakref.ref(p.grad)) for p in self._trained if p not in self._frozen]
