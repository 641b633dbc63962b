"""The training job that is planned, and what slimgrad makes of a spec in it."""

from dataclasses import dataclass, replace

import torch

from slimgrad.config.settings import Spec
from slimgrad.kernels.operands import ceil_div
from slimgrad.layout.buckets import MOST_BUCKETS
from slimgrad.methods import auto
from slimgrad.methods.registry import method_type
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.plan.optimizers import OPTIMIZERS

WIDTHS = {"fp32": 4, "bf16": 2, "fp16": 2}  # Bytes of a weight, and of a gradient.


@dataclass(frozen=True)
class Job:
    """Each node has one slow link. A job without nodes has a `node_size` of 1."""

    parameters: int
    nodes: int
    node_size: int = 1
    stage: int = 0
    precision: str = "fp32"
    optimizer: str = "adamw"
    is_sharded: bool | None = None  # If it is known. An engine's own node may be of one rank.
    # Of the link, for one hop of a collective under Horovod, whose ranks negotiate each. Others
    # need fewer, but to hide more than is needed costs no time. A measured hop has them in it.
    crossings: int = 5

    @property
    def ranks(self) -> int:
        return self.nodes * self.node_size

    @property
    def width(self) -> int:
        return WIDTHS[self.precision]

    @property
    def adam(self) -> bool:
        return self.optimizer in ("adam", "adamw")

    @property
    def entries(self) -> int:
        """On how many a rank runs the method."""
        return ceil_div(self.parameters, self.node_size)

    @property
    def sharded(self) -> bool:
        """Whether one optimizer is spread over the slow links, under slimgrad too."""
        usual = self.stage > 0 and self.node_size == 1
        return usual if self.is_sharded is None else self.is_sharded

    def resolve(self, spec: Spec) -> Spec:
        """Return what a rank runs with its peers in the other nodes, as a spec without nodes."""
        return replace(auto.choose(spec, self._stand_in(), self.sharded), node_size=1)

    def why_not(self, spec: Spec) -> str | None:
        """Say why a resolved spec would be refused."""
        if self.entries > spec.bucket_size * MOST_BUCKETS:
            return f"it needs a bucket_size of at least {ceil_div(self.entries, MOST_BUCKETS)}"
        if self.sharded and self.optimizer == "muon":
            return "Muon needs whole matrices, so ZeRO must stay inside nodes. Plan with --nodes"
        shares_steps = spec.method in ("drift", "local_steps")
        if self.stage in (1, 2) and self.optimizer == "muon" and not shares_steps:
            return "ZeRO runs Muon on each node's own gradient, so only its steps can be shared"
        if self.node_size > 1:
            return method_type(spec).why_not_over_nodes(spec, self.stage == 0)
        if self.sharded and (why_not := method_type(spec).why_not_sharded(spec)):
            return f"at stage {self.stage} each rank updates a slice of one model, but {why_not}"
        return None

    def measured_badly(self, spec: Spec) -> bool:
        return auto.advice(spec, self._stand_in(), self.sharded) is not None

    def _stand_in(self) -> Optimizers:
        return Optimizers(OPTIMIZERS[self.optimizer].stand_in([torch.zeros(1)]))
