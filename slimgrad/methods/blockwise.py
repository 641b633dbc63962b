"""What methods have in common that send a residual block by block, and apply the rate last."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from slimgrad import kernels
from slimgrad.comm.transport import Pending, Transport
from slimgrad.errors import ConfigError
from slimgrad.kernels.operands import Vector
from slimgrad.kernels.picks import LARGEST_GROUP, Picks, Units
from slimgrad.kernels.readback import Readback
from slimgrad.layout.buckets import Bucket, Parameter
from slimgrad.layout.state import ServerResidual
from slimgrad.methods.calibration import Calibration, Settings
from slimgrad.methods.decaying import Decaying, DecayingScalars
from slimgrad.methods.method import S, State, Traits
from slimgrad.methods.scalars import Scalars, stored_as
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.moments import states
from slimgrad.optimizer.stepper import Group, Stepper
from slimgrad.optimizer.weight_decay import decay_key, decays_by_rate
from slimgrad.work import picking
from slimgrad.work.pipeline import Collectives
from slimgrad.work.update import UpdateWork

DENSITY, RAMP = 0.052, 100  # One entry of 19, which is 105x fewer bytes, from this step on.
LEAST_DENSITY = 0.000031
PROMPT = 0.75  # The server's feedback, if the optimizer keeps a momentum.
_MARGIN = 1.1  # A steady gradient waits longer for its pick than a Gaussian one, and decays more.
GROUPS = 1, 3, 7, 19, 127  # Those whose symbols fill their words.


@dataclass(frozen=True)
class Server:
    """The state of a method whose own residual is the optimizer's."""

    server_residual: ServerResidual


@dataclass
class _Update:
    """From the optimizer's step to the end of the exchange."""

    weights: torch.Tensor  # The sample of them before it.
    tracked: torch.Tensor | None = None
    row_table: torch.Tensor | None = None  # If it was measured.
    report: tuple[Readback, float] | None = None


def check_density(spec: Any) -> None:
    if spec.density < LEAST_DENSITY:
        raise ConfigError(
            f"{spec.method}: a block sends at least one entry of {LARGEST_GROUP:,}, so "
            f"density={spec.density} is too low. Raise it to {LEAST_DENSITY}."
        )


def group_size(density: float, ramp: int, step: int) -> int:
    """Return of how many entries one is sent. It rises from 1 over the first `ramp` steps."""
    last = round(1 / density)
    if step + 1 >= ramp:
        return last
    return max(size for size in GROUPS if size == 1 or size * ramp <= last * (step + 1))


@dataclass
class BlockwiseScalars(DecayingScalars):
    outer_rate: float = stored_as("outer.rate", 0.0)  # As measured, if it has been.
    likeness: float | None = None  # Of the ranks' gradients.
    rows_due: float = 0.0  # The step in which the rows' second moments are next shared.
    took_over: bool | None = None  # Whether the residual began as a momentum.


class Blockwise(Decaying[S, State]):
    """With a rank's residual a, in units of the optimizer's step, and the picks C::

    p_i = damping*C(a);   a = a - p_i
    two-way:  v = mean(p_i) + s;   p = C(v);   s = v - p.      one-way:  p = mean(p_i)
    w = (1 - rate*weight_decay)*w - rate*outer_rate*boost*p
    """

    spec: Any
    scalars_type = BlockwiseScalars
    scalars: BlockwiseScalars
    traits = Traits(over_nodes=True, local=True)
    is_adam: ClassVar[bool]
    is_linear: ClassVar[bool] = False  # Whether the mean of the ranks' steps is dense training's.
    one_way_state: ClassVar[type]
    residual_key: ClassVar[str | None] = None  # In the optimizer's state, if it is there.

    def __init__(self, spec: S, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        self.settings: dict[str, Settings] = {}  # As last seen, by name.
        self._stepped: Collection[str] = ()
        self._saved: dict[str, torch.Tensor] = {}  # Until there is a calibration to take them up.
        self._calibration: Calibration | None = None
        self._update: _Update | None = None

    def residual(self, work: UpdateWork, state: State) -> AbstractContextManager[Any]:
        """Give a bucket's residual after the optimizer's step, and its second moment or None."""
        raise NotImplementedError

    def tracked(self) -> torch.Tensor:
        """Return the sample of what the optimizer's step changes."""
        parameters, drawn = self.calibration.parameters, self.calibration.sample.drawn
        residuals = self.in_optimizer([parameters[slot] for slot in drawn])
        return self.calibration.read(dict(zip(drawn, residuals, strict=True)).get)

    def change(
        self, before: torch.Tensor, after: torch.Tensor, stepped: Sequence[Settings]
    ) -> tuple[torch.Tensor, list[float]]:
        """Return the gradient or the step from what is tracked, and each slot's factor on it."""
        raise NotImplementedError

    def slots(self, stepped: Sequence[Settings]) -> torch.Tensor:
        """Return `Units.slots`. An eps of inf leaves a parameter's residual alone."""
        return self.calibration.upload([(1, settings.eps) for settings in stepped])

    def row_means(self, slots: torch.Tensor) -> torch.Tensor | None:
        """Return this rank's mean second moment for each row, if the optimizer divides by one."""
        return None

    def row_units(self) -> torch.Tensor:
        """Return `Units.rows`."""
        return self.calibration.row_table

    def after_extraction(
        self, work: UpdateWork, residual: Vector, message: torch.Tensor, picks: Picks
    ) -> None:
        """A dense bucket's message is in fp32."""

    def in_optimizer(self, parameters: Sequence[Parameter]) -> list[torch.Tensor | None]:
        """Return their residuals, where those are part of the optimizer's state."""
        key = self.residual_key
        return states(self.optimizers, parameters, key) if key else [None] * len(parameters)

    @property
    def drain(self) -> float:
        """The share of the residual that a step sends.

        Larger messages are damped to it, or it would have too little memory to replace momentum.
        """
        return picking.caught(round(1 / self.spec.density))

    @property
    def boost(self) -> float:
        """As Adam's own average does, it makes up for what decays, and for starting from zero."""
        memory = self.spec.decay * (1 - self.drain)
        filled = 1 if self.scalars.took_over else 1 - memory ** (self._step + 1)
        return _MARGIN * (1 - memory) / self.drain / filled

    @property
    def trust(self) -> float:
        """Where ranks pull apart, each one's second moment is mostly its own pull, and to divide
        by it is to vote.
        """
        return 1.0 if self.scalars.likeness is None else self.scalars.likeness**4

    @property
    def feedback(self) -> float:
        """The server's. Its delay smooths steps that have no momentum, and makes others swing."""
        return 1.0

    @property
    def step_length(self) -> float:
        """The optimizer's steps that a residual of one unit stands for."""
        return 1.0

    @property
    def calibration(self) -> Calibration:
        assert self._calibration is not None
        return self._calibration

    @property
    def outer_rate(self) -> float:
        if self.spec.outer_rate == "measured":
            return self.scalars.outer_rate or self.calibration.gauge.outer_rate
        return float(self.spec.outer_rate or 1)

    @property
    def sections(self) -> dict[int | None, int]:
        """Groups with different rates share buckets, but optimizers step at different times."""
        return dict(enumerate(self.optimizers.owners()))

    def update_sections(self) -> bool:
        return False

    def state_for(self, nodes: int) -> type:
        """Between two nodes a server would save no byte."""
        two_way = nodes > 2 if self.spec.two_way is None else self.spec.two_way
        return self.state_type if two_way else self.one_way_state

    def begin_step(self, step: int) -> None:
        self._step = step

    def see_optimizer(self, stepper: Stepper) -> None:
        read = {id(g): self._read(stepper.optimizer, g) for g in stepper.distinct_groups}
        self.settings |= {name: read[id(group)] for name, group in stepper.groups.items()}
        self._stepped = stepper.groups.keys() - self.frozen(stepper)

    def stepped(self, parameter: Parameter) -> Settings:
        return self.settings[parameter.name] if parameter.name in self._stepped else Settings()

    def overrides(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        return {decay_key(group): 0.0} if decays_by_rate(optimizer, group) else {}

    def before_prepare(self, buckets: Sequence[Bucket], nodes: int) -> None:
        self._arrange(buckets, nodes)
        self._update = self._update or _Update(self.calibration.read())

    def prepare(self, work: UpdateWork, state: State) -> None:
        pass

    def revert(self, work: UpdateWork, state: State) -> None:
        pass

    def watch_step(self, prepared: Collection[Bucket], buckets: Sequence[Bucket]) -> None:
        if self._update and self._update.tracked is None:
            self._update.tracked = self.tracked()

    def calibrate(
        self, transport: Transport, trained: Sequence[Parameter]
    ) -> Pending[Pending[None]]:
        spec, calibration, update = self.spec, self.calibration, self._update
        assert update is not None
        assert update.tracked is not None
        self._group = group_size(spec.density, spec.ramp, self._step)
        self._one_way = self.state_for(transport.size) is self.one_way_state
        self._drain, self._feedback, self._rows = self.drain, self.feedback, self.row_units()
        scale = -self.outer_rate * self.boost * self.step_length / transport.size**self._one_way

        stepped = [self.stepped(parameter) for parameter in calibration.parameters]
        change = self.change(update.tracked, self.tracked(), stepped)
        self._slots = self.slots(stepped)
        own = self.row_means(self._slots) if self._step >= self.scalars.rows_due else None
        self._sums = sums = calibration.start(transport, stepped, scale, *change, own)

        def wait() -> Pending[None]:
            update.row_table = None if own is None else self._row_table(own, sums.means()[2])
            update.report = calibration.report(sums, update.weights), scale
            return lambda: None

        return wait

    def exchange(self, work: UpdateWork, state: State) -> Collectives[None]:
        bucket, calibration = work.bucket, self.calibration
        servers = 1 if bucket.dense or self._one_way else work.transport.size
        picks = calibration.picks(bucket, servers, self._group)
        with self.residual(work, state) as (a, second), work.watching(a):
            units = Units(self._slots, self._rows, second)
            if bucket.dense:
                message = picking.extract_all(work, a, picks, units, self._drain)
            else:
                damping = self._drain / picking.caught(self._group)
                message = kernels.extract_picks(a, picks, units, damping)
            self.after_extraction(work, a, message, picks)
        if bucket.dense:
            total = yield work.transport.all_reduce(f"{work.name}.sum", message)
            total = total if self._one_way else total / work.transport.size
            return picking.apply_all(work, total, picks, self._sums.factors())
        error = getattr(state, "server_residual", None)
        messages = yield from picking.send(work, message, picks, error, self._feedback)
        return picking.apply(work, messages, picks, self._sums.factors())

    def end_update(self, kept: bool) -> None:
        update, self._update, self._stepped = self._update, None, ()
        if not (kept and update and update.report):
            return
        calibration = self.calibration
        # It is from the steps before this one. Only the second step waits for the first's reading.
        if self._step:
            self.scalars.outer_rate = calibration.gauge.outer_rate
            self.scalars.likeness = calibration.gauge.likeness
        calibration.keep(*update.report, [self.settings[p.name] for p in calibration.parameters])
        if update.row_table is not None:
            calibration.row_table = update.row_table
            wait = min(self._step + 1, calibration.rows.period)
            self.scalars.rows_due = self._step + wait

    def roll_back(self, flag: torch.Tensor) -> None:
        if self._calibration:
            self._calibration.roll_back(flag)

    def stats(self) -> dict[str, float]:
        return self._calibration.stats() if self._calibration else {}

    def summaries(self) -> dict[str, torch.Tensor]:
        return self._calibration.summaries() if self._calibration else self._saved

    def load_summaries(self, saved: dict[str, torch.Tensor]) -> None:
        self._saved, self._calibration, self._update = saved, None, None

    def pool_scalars(self, first: BlockwiseScalars) -> Scalars:
        return BlockwiseScalars(dense_below=first.dense_below, own_norm=first.own_norm)

    def _held(self) -> list[torch.Tensor]:
        found = self.in_optimizer(self.calibration.parameters)
        return [residual for residual in found if residual is not None]

    def _read(self, optimizer: Optimizer, group: Group) -> Settings:
        rate = 1.0 if group.get("lr") is None else float(group["lr"])
        decay = rate * group[decay_key(group)] if decays_by_rate(optimizer, group) else 0.0
        return Settings(rate, decay, eps=0.0)

    def _row_table(self, own: torch.Tensor, common: torch.Tensor) -> torch.Tensor:
        """Return a factor and a term, which turn this rank's second moment into the common one.

        A row below the mean gets a term and no factor, which a new gradient would inflate.
        """
        common = common.nan_to_num(0, 0)  # One rank's overflow must not stop the row on all.
        trust = self.trust
        times = trust * (common / own).where(own > common, 1)
        plus = common - trust * torch.minimum(own, common)
        return torch.stack([times, plus], 1).where(common[:, None] > 0, self.calibration.plain_row)

    def _arrange(self, buckets: Sequence[Bucket], nodes: int) -> None:
        if self._calibration and self._calibration.buckets is buckets:
            return
        saved, self._saved = self.summaries(), {}
        self._calibration = Calibration(buckets, 1 if self.is_linear else nodes, self.is_adam)
        if not self._calibration.take_up(saved):
            self.scalars.rows_due = 0
        groups, owners = self.optimizers.param_groups, self.optimizers.owners()
        for p in self._calibration.parameters:  # This rank may skip its first step.
            if p.name not in self.settings and p.group is not None:
                member = self.optimizers.members[owners[p.group]]
                self.settings[p.name] = self._read(member, groups[p.group])
