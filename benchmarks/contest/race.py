"""Loss against the clock: each entrant's mean curve, at the pace of its step on real ranks."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.contest.entrants import DENSE, Entrant
from benchmarks.contest.standings import Contest
from benchmarks.contest.timing import IN_RAMP, STOCK
from benchmarks.convergence.training import Run
from benchmarks.harness import markdown
from benchmarks.link import network
from benchmarks.link.launching import launch_ranks
from benchmarks.peers import is_peer
from slimgrad.methods.blockwise import RAMP

Times = dict[str, dict[str, list[float]]]  # Link, spec, and a step's seconds in each turn.
Links = Mapping[float, Mapping[str, float | None]]  # Latency, name, and bits a second.

_MARGIN = 1.02  # The goal, over dense's final loss.
_SCHEDULES = 1, 1.4, 2, 2.8  # Times dense's steps.
_CLOSE = 1.005  # Over the goal. If the first seed ends further off, the others are not run.


class Racer(NamedTuple):
    run: Run
    curve: list[tuple[float, float]]  # Steps, and the mean test loss after so many.
    seeds: list[list[tuple[float, float]]]  # Their own curves.


def racer(contest: Contest, name: str, seeds: list[Run]) -> Racer:
    run = seeds[0]._replace(spec=name) if name in STOCK else seeds[0]
    return Racer(run, _curve(contest, seeds), [_curve(contest, [seed]) for seed in seeds])


def racers(contest: Contest, entrants: Mapping[str, Entrant]) -> dict[str, Racer]:
    """Those whose runs are not all there are left out."""
    field = lineup(contest, entrants).items()
    return {n: racer(contest, n, runs) for n, runs in field if set(runs) <= set(contest.results)}


def lineup(contest: Contest, entrants: Mapping[str, Entrant]) -> dict[str, list[Run]]:
    """Return each one's runs on the shortest schedule that reaches the goal, or the next to try.

    One that ends short of the goal may still be the first there, if its steps are quick.
    """
    if not (dense := contest.finals(DENSE)):
        return {}
    goal = _goal(_curve(contest, dense))

    def shortest(finals: list[Run]) -> list[Run]:
        for factor in _SCHEDULES:
            runs = [run._replace(steps=round(factor * run.steps)) for run in finals]
            if runs[0] not in contest.results:
                return runs[:1]
            is_close = contest.results[runs[0]]["test"] < _CLOSE * goal
            is_made = set(runs) <= set(contest.results)
            if is_close and (not is_made or steps_to(goal, _curve(contest, runs))):
                return runs
        return runs if is_close else runs[:1]

    finals = {name: contest.finals(each) for name, each in entrants.items() if each.races}
    return dict.fromkeys(STOCK, dense) | {n: shortest(runs) for n, runs in finals.items() if runs}


def _curve(contest: Contest, runs: list[Run]) -> list[tuple[float, float]]:
    results = {run: contest.results[run] for run in runs}
    seeds = [dict(r.get("curve", [])) | {run.steps: r["test"]} for run, r in results.items()]
    return [(steps, mean(seed[steps] for seed in seeds)) for steps in seeds[0]]


def time_steps(field: Mapping[str, Racer], links: Links, turns: int, out: Path) -> Times:
    runs, ranks, found = [racer.run for racer in field.values()], field["dense"].run.ranks, {}
    for latency, rates in links.items():
        with network.namespaces(ranks, latency):
            trial = "steps", turns, runs, list(rates.items())
            found |= launch_ranks("benchmarks.contest.timing", ranks, "DDP", out, *trial)
    return found


def seconds_for(steps: float, spec: str, times: dict[str, list[float]]) -> float:
    """A ramp's steps have a pace of their own."""
    pace = median(times[spec])
    return steps * pace + min(steps, RAMP) * (median(times.get(IN_RAMP + spec, [pace])) - pace)


def steps_to(goal: float, curve: list[tuple[float, float]]) -> float | None:
    """Return where the line through the points first comes down to the goal."""
    if curve[0][1] <= goal:
        return curve[0][0]
    for (start, high), (end, low) in pairwise(curve):
        if low <= goal:
            return start + (end - start) * (high - goal) / (high - low)
    return None


def table(field: Mapping[str, Racer], times: Times) -> str:
    goal, has_seeds = _goal(field["dense"].curve), len(field["dense"].seeds) > 1
    head = ["method", f"steps to {goal:.3f}", *["by seed"] * has_seeds]
    head += [f"{what}, {link}" for what in ("ms a step", "seconds") for link in times]
    lines = []
    for name, (run, curve, seeds) in field.items():
        steps, spec = steps_to(goal, curve), run.spec
        lines.append([name, f"{_counted(steps)} of {run.steps:,}"])
        lines[-1] += ["; ".join(_counted(steps_to(goal, seed)) for seed in seeds)] * has_seeds
        lines[-1] += [f"{1000 * median(t[spec]):.1f}" for t in times.values()]
        word, steps = "" if steps else "over ", steps or run.steps
        lines[-1] += [f"{word}{seconds_for(steps, spec, t):.0f}" for t in times.values()]
    return markdown(head, lines)


def _counted(steps: float | None) -> str:
    return f"{steps:,.0f}" if steps else "none"


def plot(field: Mapping[str, Racer], times: Times, path: Path) -> None:
    goal, links = _goal(field["dense"].curve), [link for link in times if link != "unshaped"]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, link in zip(
        figure.subplots(1, len(links), sharey=True, squeeze=False)[0], links, strict=True
    ):
        for name, (run, curve, _) in field.items():
            ours = not (is_peer(run.spec) or name in STOCK)
            shown = [(seconds_for(steps, run.spec, times[link]), loss) for steps, loss in curve]
            label = f"slimgrad's {name}" if ours else name
            color = f"C{list(field).index(name) % 10}"
            axes.plot(
                *zip(*shown, strict=True),
                lw=2.6 if ours else 1.2,
                label=label,
                color=color,
                ls="--" if name in STOCK else "-",
            )
        axes.axhline(goal, color="black", lw=1, ls=":", label="dense's final loss + 2%")
        axes.set(title=f"{run.ranks} ranks at {link}", xlabel="seconds", xscale="log")
        axes.set_ylim(0.96 * goal, 1.15 * goal)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:,g}")
        axes.tick_params(which="minor", labelbottom=False)
    figure.axes[0].set_ylabel("test loss")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=100)


def _goal(dense: list[tuple[float, float]]) -> float:
    return _MARGIN * dense[-1][1]
