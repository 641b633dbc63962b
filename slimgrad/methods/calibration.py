"""What ranks tell each other beside their picks, in one all-reduce for each step.

It has each parameter's rate, so that a rank that did not step applies the same update as the
others. It also has the gauge's sample, and in some steps the rows' means.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from slimgrad.comm.transport import Transport, summed
from slimgrad.diagnostics.gauge import Gauge, Reading
from slimgrad.kernels.picks import Picks
from slimgrad.kernels.readback import Readback
from slimgrad.layout.buckets import Bucket, parameters_in
from slimgrad.layout.sample import Sample
from slimgrad.optimizer.rows import Rows

_SAMPLED = 32, 256, 8192  # Entries: at least, at most, and otherwise one in so many.


class Settings(NamedTuple):
    """The script's own, for one parameter. The defaults are for one that was not stepped."""

    rate: float = 0.0
    decay: float = 0.0  # The share of the weights that a step takes away.
    first: float = 0.0  # Adam's betas and eps.
    second: float = 0.0
    eps: float = math.inf


class Sums:
    """The all-reduce of one step. `scale` is the factor from a rate to that of the messages."""

    def __init__(self, transport: Transport, parts: Sequence[torch.Tensor], scale: float) -> None:
        self._wait = cache(summed(transport, "rates", torch.cat(list(parts))))
        self._sizes, self._ranks, self.scale = [*map(len, parts)], transport.size, scale
        self._factors: torch.Tensor | None = None

    def factors(self) -> torch.Tensor:
        """For `kernels.add_picks`: the means over the ranks that have stepped each parameter."""
        if self._factors is None:
            totals = self._wait()[: self._sizes[0]].view(-1, 3)
            self._factors = totals[:, 1:] / totals[:, :1].clamp(min=1)
            self._factors[:, 0] += 1
        return self._factors

    def means(self) -> Sequence[torch.Tensor]:
        """Return the means over all ranks of the parts after the first."""
        return (self._wait()[self._sizes[0] :] / self._ranks).split(self._sizes[1:])


class Calibration:
    """It serves one set of buckets. A parameter's slot is its place in `parameters`."""

    def __init__(self, buckets: Sequence[Bucket], nodes: int, adam: bool) -> None:
        self.buckets, self.device, self.nodes = buckets, buckets[0].device, nodes
        self.parameters = parameters_in(buckets)
        least, most, share = _SAMPLED
        entries = min(max(sum(bucket.size for bucket in buckets) // share, least), most)
        self.rows, self.sample = Rows(self.parameters), Sample(self.parameters, entries)
        self._gauge = Gauge(len(self.sample.owners), nodes, adam)
        self.plain_row, self._never = self.upload([1, 0]), self.upload([0])
        self.row_table, self._went_back = self.plain_row.repeat(self.rows.count, 1), self._never
        self.running: torch.Tensor | None = None  # Means of the gradients, if the method has any.
        self._unread: tuple[Readback, float, np.ndarray] | None = None
        self._picks: dict[Bucket, Picks] = {}

    def picks(self, bucket: Bucket, servers: int, group: int) -> Picks:
        picks = self._picks.get(bucket)
        if not (picks and (len(picks.sizes), picks.group) == (servers, group)):
            parts = [*map(self.rows.part, bucket.pieces)]
            picks = self._picks[bucket] = Picks(parts, bucket.cuts(servers), group)
        return picks

    def upload(self, numbers: Iterable[Any]) -> torch.Tensor:
        host = torch.from_numpy(np.asarray(numbers, np.float32))
        return host.to(self.device, non_blocking=True)

    def read(self, tensor: Callable[[int], torch.Tensor | None] | None = None) -> torch.Tensor:
        """Return the sample of the weights, or of other tensors by slot."""
        return self.sample.read(tensor or (lambda i: self.parameters[i].weights.data), self.device)

    def start(
        self,
        transport: Transport,
        stepped: Sequence[Settings],
        scale: float,
        change: torch.Tensor,
        lengths: Sequence[float],
        row_means: torch.Tensor | None,
    ) -> Sums:
        """The sample's gradient, or its step, is its `change` times its parameter's length."""
        table = np.array([(s.eps < math.inf, -s.decay, s.rate * scale) for s in stepped])
        numbers = np.append(table, np.array(lengths)[self.sample.owners])
        told, length = self.upload(numbers).split([table.size, len(change)])
        g = (change * length).where(length != 0, 0)
        return Sums(transport, [told, g, g * g, g[:0] if row_means is None else row_means], scale)

    def report(self, sums: Sums, weights_before: torch.Tensor) -> Readback:
        """Once the weights are updated, start to bring the gauge's numbers to the host."""
        parts = *sums.means()[:2], weights_before, self.read(), sums.factors().view(-1)
        return Readback(torch.cat([*parts, self._went_back]))

    def keep(self, report: Readback, scale: float, settings: Sequence[Settings]) -> None:
        """The gauge reads it only when next asked, since to wait now would hold up the host."""
        adam = np.array([(s.first, s.second, s.eps) for s in settings])[self.sample.owners]
        self._unread, self._went_back = (report, scale, adam.T), self._never

    def running_like(self, new: torch.Tensor) -> torch.Tensor:
        old = self.running
        return old if old is not None and old.shape == new.shape else torch.zeros_like(new)

    def roll_back(self, flag: torch.Tensor) -> None:
        flag = flag.to(self.device)
        self._went_back = torch.maximum(self._went_back, flag)
        self.row_table = self.row_table.where(flag == 0, self.plain_row)
        if self.running is not None:
            self.running = self.running.where(flag == 0, 0)

    @property
    def gauge(self) -> Gauge:
        if self._unread:
            (report, scale, adam), self._unread = self._unread, None
            numbers, owners = np.array(report.get()), self.sample.owners
            mean, square, before, after = numbers[: 4 * len(owners)].reshape(4, -1)
            keep, rate = numbers[4 * len(owners) : -1].reshape(-1, 2)[owners].T
            if numbers[-1]:
                self._gauge.state.zero_()
            self._gauge.see(Reading(mean, square, before * keep - after, rate / scale, *adam))
        return self._gauge

    def stats(self) -> dict[str, float]:
        """A report that is still on its way counts later."""
        arrived = self._unread is None or self._unread[0].is_ready()
        return (self.gauge if arrived else self._gauge).stats()

    def summaries(self) -> dict[str, torch.Tensor]:
        own = {} if self.running is None else {"running": self.running}
        return {"rows": self.row_table, "gauge": self.gauge.state} | own

    def take_up(self, saved: dict[str, torch.Tensor]) -> bool:
        """Say whether they fit. They do not if other parameters were trained."""
        own = self.summaries()
        if fits := all(key in saved and saved[key].shape == own[key].shape for key in own):
            for key, tensor in own.items():
                tensor.copy_(saved[key])
        if fits and "running" in saved:
            self.running = saved["running"].to(self.device, torch.float32, copy=True)
        return fits
