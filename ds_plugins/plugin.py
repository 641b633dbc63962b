"""Joining the parts to one engine."""

import logging
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ds_plugins import seams
from ds_plugins.checkpoints import carry_state
from ds_plugins.config import Options
from ds_plugins.reduction import Reduction
from ds_plugins.support import INSTEAD, refuse
from ds_plugins.weights import WeightSharing
from slimgrad.config.names import matching
from slimgrad.config.settings import Spec
from slimgrad.diagnostics.health import idle_stats
from slimgrad.drivers.driver import Engine
from slimgrad.methods.method import ErrorFeedback
from slimgrad.methods.registry import method_type

log = logging.getLogger("slimgrad")


class Plugin:
    def __init__(self, engine: Any, spec: Spec, options: Options) -> None:
        self._engine = engine
        self._reduction: Reduction | None = None
        backend = self._backend = seams.backend_for(engine)
        if backend.partitioned and (why_not := method_type(spec).why_not_sharded(spec)):
            raise refuse(
                f"this engine splits the optimizer over the ranks, but {why_not}. {INSTEAD}"
            )
        members = backend.members()
        names = _agree(spec, options, [member.name for member in members])
        matching(spec.exclude, names)  # A wrong pattern is an error on one rank too.
        if backend.replicas == 1:
            log.info("there is one data-parallel rank, so nothing is sent or compressed")
            return
        facts = Engine(
            shutdowns=[(dist, "destroy_process_group")],
            sharded=backend.partitioned,
            narrow_residual=options.residual == "bf16",
            dense=backend.tied(),
            names=names,
        )
        reduction = Reduction(spec, facts, engine.basic_optimizer, members, backend.replicas)
        self._reduction, self._checked = reduction, False
        # Weights are counted with the gradients of the data-parallel group.
        meter = next(iter(reduction.synchronizers.values())).meter
        self._weights = WeightSharing(options, spec.bucket_size, meter)
        backend.attach(reduction, options, meter)
        backend.around_step(self._step)
        carry_state(engine, reduction, backend.forget)
        for synchronizer in reduction.synchronizers.values():
            synchronizer.attach()
        if dist.get_rank() == 0:
            self._announce(reduction, options)

    def stats(self) -> dict[str, float]:
        if self._reduction is None:
            return idle_stats()
        parts = [synchronizer.stats() for synchronizer in self._reduction.synchronizers.values()]
        first = parts[0]
        added = (key for key in first if "bytes" in key or "seconds" in key)
        return first | {key: sum(part[key] for part in parts) for key in added}

    def _step(self, take_step: Callable[[], None]) -> None:
        reduction, backend = self._reduction, self._backend
        assert reduction is not None
        if not (self._checked or reduction.count):
            raise RuntimeError(
                "the first step's gradients did not pass through slimgrad. Call engine.backward "
                "before engine.step, and leave the reduction to the engine."
            )
        self._checked = True
        groups = backend.partitions()
        self._weights.remember(groups)
        with (
            backend.skipping(not reduction.finite),
            backend.sharing_weights(lambda: self._weights.share(groups, reduction.finite)),
        ):
            take_step()
        reduction.end_step()
        if self._engine.monitor.enabled and dist.get_rank() == 0:
            at, figures = self._engine.global_samples, self.stats().items()
            self._engine.monitor.write_events([(f"slimgrad/{k}", v, at) for k, v in figures])

    def _announce(self, reduction: Reduction, options: Options) -> None:
        synchronizers = reduction.synchronizers.values()
        size = sum(synchronizer.state_bytes() for synchronizer in synchronizers)
        halves = options.residual == "fp32" and all(
            isinstance(synchronizer.method, ErrorFeedback) for synchronizer in synchronizers
        )
        advice = "; residual=bf16 halves it" if halves else ""
        log.info(
            f"the method's state takes {size / 1e6:,.1f} MB on each rank{advice if size else ''}"
        )
        if tied := self._backend.tied():
            log.info(
                f"{', '.join(sorted(tied))} travel dense, so that their tied copies stay equal"
            )


def _agree(spec: Spec, options: Options, names: list[str]) -> list[str]:
    """Check that all ranks have one entry. Return the names in all pipeline stages."""
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (f"{spec} with {options}", names))
    for rank, (entry, _) in enumerate(everyone):
        if entry != everyone[0][0]:
            raise refuse(f"rank 0 has {everyone[0][0]}, but rank {rank} has {entry}. Use one file.")
    return list(dict.fromkeys(name for _, own in everyone for name in own))
