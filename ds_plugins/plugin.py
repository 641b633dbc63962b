"""Joining the parts to one engine."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ds_plugins.checkpoints import carry_state
from ds_plugins.config import Options
from ds_plugins.gathering import gather
from ds_plugins.nodes import NodeChoice
from ds_plugins.reduction import Reduction
from ds_plugins.seams import muon
from ds_plugins.seams.choice import backend_for
from ds_plugins.seams.nodes import InsideNode
from ds_plugins.support import INSTEAD, refuse
from ds_plugins.untrained import keep_inside
from slimgrad.comm.nodes import split_job
from slimgrad.config.names import matching
from slimgrad.diagnostics.health import idle_stats
from slimgrad.drivers.driver import Engine
from slimgrad.drivers.step import Step
from slimgrad.kernels.operands import ceil_div
from slimgrad.logs import log
from slimgrad.methods.registry import method_type
from slimgrad.patching import before_forward


class Plugin:
    def __init__(self, engine: Any, choice: NodeChoice) -> None:
        self._engine, spec, options = engine, choice.spec, choice.options
        self._reduction: Reduction | None = None
        if engine.basic_optimizer is None:
            self._edits = keep_inside(engine, choice.layout)
            return
        backend = self._backend = backend_for(engine, choice.layout)
        sharded = backend.partitioned and not (backend.nodes or choice.is_one_node)
        if sharded and (why_not := method_type(spec).why_not_sharded(spec)):
            raise refuse(
                f"this engine splits the optimizer over the ranks, but {why_not}. {INSTEAD}"
            )
        members = backend.members()
        names = _names_in_all_stages([member.name for member in members])
        matching(spec.exclude, names)  # A wrong pattern is an error on one rank too.
        if backend.replicas == 1 or choice.is_one_node:
            what = (
                "node, so nothing is"
                if choice.is_one_node
                else "data-parallel rank, so nothing is sent or"
            )
            log.info(f"there is one {what} compressed")
            return
        if has_muon := muon.is_in_zero(backend):
            muon.check_engine(backend)
        entries = sum(getattr(m.model, "ds_numel", m.model.numel()) for m in members)
        facts = Engine(
            shutdowns=[(dist, "destroy_process_group")],
            sharded=sharded,
            stage=int(engine.zero_optimization_stage()),
            overlaps_backward=bool(engine.zero_optimization() and engine.zero_overlap_comm()),
            stock_buckets=ceil_div(entries, int(engine.zero_reduce_bucket_size()) or 1),
            narrow_residual=options.residual == "bf16",
            dense=() if backend.nodes else backend.tied(),
            names=names,
            hosts=choice.hosts,
            split=split_job,
            nodes=backend.nodes,
            overlaps=backend.overlaps(members),
            steps_in_parts=backend.nodes is not None,
            skips_huge_gradients=backend.nodes is not None,
            clips_steps=has_muon,
            clipping=None if engine.optimizer is engine.basic_optimizer else self._clipping,
        )
        if isinstance(backend, InsideNode) and method_type(spec).traits.own_weights:
            facts = replace(facts, **backend.for_own_weights(members, facts.overlaps))
        reduction = Reduction(spec, facts, engine.basic_optimizer, members, backend.replicas)
        self._reduction = reduction
        # Weights are counted with the gradients of the data-parallel group.
        first = next(iter(reduction.synchronizers.values()))
        if has_muon:
            muon.attach(backend, first.method.spec)
        backend.attach(reduction, options, first.meter)
        if first.step.driver.keeps_own_time and not engine.zero_optimization():
            backend.clip_alone()
        backend.around_step(self._step)
        carry_state(backend, reduction)
        for synchronizer in reduction.synchronizers.values():
            synchronizer.attach()
            if not (backend.partitioned or backend.nodes):
                call = partial(_before_forward, synchronizer.step)
                backend.installed.callback(before_forward(engine, call))
        if dist.get_rank() == 0:
            self._announce(reduction, options)

    def remove(self) -> None:
        """Undo what was done to the engine. All ranks call it, between steps."""
        if self._reduction is None:
            return
        if self._backend.nodes:
            raise RuntimeError("this engine was built to shard inside a node, and cannot be stock")
        for synchronizer in self._reduction.synchronizers.values():
            synchronizer.remove()
        self._backend.installed.close()
        self._reduction = None

    def stats(self) -> dict[str, float]:
        if self._reduction is None:
            return idle_stats()
        parts = [synchronizer.stats() for synchronizer in self._reduction.synchronizers.values()]
        first = parts[0]
        added = (key for key in first if "bytes" in key or "seconds" in key)
        return first | {key: sum(part[key] for part in parts) for key in added}

    def _clipping(self) -> float:
        most, norm = self._engine.gradient_clipping(), self._engine.get_global_grad_norm()
        return min(most / float(norm), 1.0) if most and norm else 1.0

    def _step(self, take_step: Callable[[], None]) -> None:
        reduction = self._reduction
        assert reduction is not None
        with self._backend.stepping():
            take_step()
        reduction.end_step()
        self._backend.after_step()
        if self._engine.monitor.enabled and dist.get_rank() == 0:
            at, figures = self._engine.global_samples, self.stats().items()
            self._engine.monitor.write_events([(f"slimgrad/{k}", v, at) for k, v in figures])

    def _announce(self, reduction: Reduction, options: Options) -> None:
        synchronizers = reduction.synchronizers.values()
        size = sum(synchronizer.state_bytes() for synchronizer in synchronizers)
        halves = options.residual == "fp32" and all(
            synchronizer.method.traits.absorbs for synchronizer in synchronizers
        )
        advice = "; residual=bf16 halves it" if halves and size else ""
        if not reduction.has_nodes:  # Otherwise the line about the nodes has said it.
            log.info(f"the method's state takes {size / 1e6:,.1f} MB on each rank{advice}")
        if not self._backend.nodes and (tied := self._backend.tied()):
            log.info(
                f"{', '.join(sorted(tied))} travel dense, so that their tied copies stay equal"
            )


def _before_forward(step: Step) -> None:
    if torch.is_grad_enabled():
        step.before_accumulating()
    step.before_forward()


def _names_in_all_stages(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name for own in gather(names) for name in own))
