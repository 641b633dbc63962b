"""What a trial prints."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slimgrad.plan.forecast import Forecast, Line, Pace
from slimgrad.plan.job import Job
from slimgrad.plan.printing import aligned, bits_a_second
from slimgrad.plan.recommendation import MARGIN, MORE_STEPS

_SETTLED = 50  # Steps, the memory of the gauge.


class Figures(NamedTuple):
    """One rank's."""

    host: str
    steps: int
    pace: Pace
    peak: int
    gauge: dict[str, float]


def report(ranks: Sequence[Figures], forecast: Forecast | None, job: Job) -> Iterator[str]:
    """Without a forecast, nothing was compressed."""
    hosts, slowest = {each.host for each in ranks}, max(ranks, key=lambda f: f.pace.computing)
    pace, steps = slowest.pace, max(each.steps for each in ranks)
    computing, lines, best = forecast.lines(pace) if forecast else (pace.computing, [], None)
    yield f"Trial of {steps} steps on {_some(len(ranks), 'rank')} of {_some(len(hosts), 'host')}"
    yield ""
    facts = {"computing": f"{computing:.3f} s a step"}
    if forecast:
        link = forecast.link
        rate = bits_a_second(max(link.bandwidth, link.ring_bandwidth))
        facts["link"] = f"{rate}, {link.latency * 1e3:,.1f} ms an exchange"
    facts["peak memory"] = f"{max(each.peak for each in ranks) / 1e9:,.2f} GB on a rank"
    for key, value in ranks[0].gauge.items():
        if forecast and math.isfinite(value):
            facts[key] = f"{value:.2f} under {forecast.tried}; {_remark(forecast, steps)}"
    yield from (f"{name:<13}{fact}" for name, fact in facts.items())
    yield ""
    if best:
        yield from _table(lines)
        yield ""
        yield from _verdict(lines, best)
    else:
        yield "Nothing was compressed, so there is no link to measure."
    if len(hosts) == 1:
        yield ""
        yield "These ranks share one host. To predict a step on two, put in your link's bandwidth:"
        yield (
            f"  python -m slimgrad.plan --parameters {job.parameters} --step-time {computing:.3g}s "
            f"--optimizer {job.optimizer} --precision {job.precision} --stage {job.stage} "
            f"--nodes 2 --node-size {len(ranks)} --bandwidth 1Gbit"
        )


def _remark(forecast: Forecast, steps: int) -> str:
    if not forecast.runs_adam:
        return "with this optimizer, it can be low in a good run"
    return "1 is ideal" + ", and so short a run reads lower" * (steps < _SETTLED)


def _table(lines: Sequence[Line]) -> Iterator[str]:
    rows = [["", "MB sent", "step", "speed-up", ""]]
    for line in lines:
        figures = f"{line.sent / 1e6:,.3f}", f"{line.seconds:,.3f} s"
        source = "measured" if line.is_measured else "predicted"
        rows.append([line.name, *figures, f"{lines[0].seconds / line.seconds:.2f}x", source])
    yield from aligned(rows)


def _verdict(lines: Sequence[Line], best: Line) -> Iterator[str]:
    local = [line for line in lines if line.name.startswith("local_steps")]
    if best not in local and any(line.seconds < (1 - MARGIN) * best.seconds for line in local):
        yield f"A step of local_steps counts {MORE_STEPS} times, since its loss falls more slowly."
    if best.is_stock:
        yield f"Stock is as fast: no spec that keeps the loss takes {MARGIN:.0%} off its step."
        yield f"Recommended: {best.name}, with no compression"
    else:
        yield "Recommended, in the place of --trial:"
        yield f"  --compression {best.name}"


def _some(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"
