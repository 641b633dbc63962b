"""Loss against the clock: each entrant's mean curve, at the pace of its step on real ranks."""

import math
from collections.abc import Mapping
from itertools import chain, pairwise
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.contest.entrants import DENSE, Entrant
from benchmarks.contest.standings import Contest
from benchmarks.contest.timing import STOCK
from benchmarks.convergence.training import Run
from benchmarks.harness import markdown
from benchmarks.link import network
from benchmarks.link.launching import launch_ranks
from benchmarks.peers import is_peer

Times = dict[str, dict[str, list[float]]]  # Link, spec, and a step's seconds in each turn.

_MARGIN = 1.02  # The goal, over dense's final loss.
_LONGER = 1.25, 1.5  # Schedules, for a method that ends short of the goal.


class Racer(NamedTuple):
    run: Run
    curve: list[tuple[float, float]]  # Steps, and the mean test loss after so many.


def racer(contest: Contest, name: str, seeds: list[Run]) -> Racer:
    return Racer(
        seeds[0]._replace(spec=name) if name in STOCK else seeds[0], _curve(contest, seeds)
    )


def racers(contest: Contest, entrants: Mapping[str, Entrant]) -> dict[str, Racer]:
    """Each takes its quickest schedule. Those whose runs are not all there are left out."""
    if not (field := lineup(contest, entrants)):
        return {}
    found, goal = {}, _goal(_curve(contest, field["dense"][0]))
    for name, schedules in field.items():
        if set(chain(*schedules)) <= set(contest.results):
            tries = [racer(contest, name, runs) for runs in reversed(schedules)]
            found[name] = min(tries, key=lambda each: steps_to(goal, each.curve) or math.inf)
    return found


def lineup(contest: Contest, entrants: Mapping[str, Entrant]) -> dict[str, list[list[Run]]]:
    """Return each method's best entry, as the seeds' runs for each schedule. fp16 has dense's.

    A method that ends short of the goal may still be the first there, if its steps are quick.
    """
    if not (dense := contest.finals(DENSE)):
        return {}
    goal = _goal(_curve(contest, dense))
    finals = {name: runs for name, each in entrants.items() if (runs := contest.finals(each))}
    best: dict[str, str] = {}
    for name in sorted(finals, key=lambda n: mean(contest.results[r]["tune"] for r in finals[n])):
        best.setdefault(entrants[name].spec.partition(":")[0], name)
    found = {name: [dense] for name in STOCK}
    for name, runs in finals.items():
        if name in best.values():
            factors = (1,) if steps_to(goal, _curve(contest, runs)) else _LONGER
            found[name] = [[r._replace(steps=round(x * r.steps)) for r in runs] for x in factors]
    return found


def _curve(contest: Contest, runs: list[Run]) -> list[tuple[float, float]]:
    results = {run: contest.results[run] for run in runs}
    seeds = [dict(r.get("curve", [])) | {run.steps: r["test"]} for run, r in results.items()]
    return [(steps, mean(seed[steps] for seed in seeds)) for steps in seeds[0]]


def time_steps(field: Mapping[str, Racer], turns: int, out: Path) -> Times:
    runs, ranks = [racer.run for racer in field.values()], field["dense"].run.ranks
    with network.namespaces(ranks):
        return launch_ranks("benchmarks.contest.timing", ranks, "DDP", out, "steps", turns, runs)


def steps_to(goal: float, curve: list[tuple[float, float]]) -> float | None:
    """Return where the line through the points first comes down to the goal."""
    if curve[0][1] <= goal:
        return curve[0][0]
    for (start, high), (end, low) in pairwise(curve):
        if low <= goal:
            return start + (end - start) * (high - goal) / (high - low)
    return None


def table(field: Mapping[str, Racer], times: Times) -> str:
    goal = _goal(field["dense"].curve)
    head = ["method", f"steps to {goal:.3f}"]
    head += [f"{what}, {link}" for what in ("ms a step", "seconds") for link in times]
    lines = []
    for name, (run, curve) in field.items():
        steps, paces = steps_to(goal, curve), [median(own[run.spec]) for own in times.values()]
        lines.append([name, f"{f'{steps:,.0f}' if steps else 'none'} of {run.steps:,}"])
        lines[-1] += [f"{1000 * pace:.1f}" for pace in paces]
        lines[-1] += [f"{steps * pace:.0f}" if steps else "" for pace in paces]
    return markdown(head, lines)


def plot(field: Mapping[str, Racer], times: Times, path: Path) -> None:
    goal, links = _goal(field["dense"].curve), [link for link in times if link != "unshaped"]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, link in zip(
        figure.subplots(1, len(links), sharey=True, squeeze=False)[0], links, strict=True
    ):
        for name, (run, curve) in field.items():
            pace, ours = median(times[link][run.spec]), not (is_peer(run.spec) or name in STOCK)
            shown = [(steps * pace, loss) for steps, loss in curve if loss < 1.25 * goal]
            label = f"slimgrad's {name}" if ours else name
            axes.plot(*zip(*shown, strict=True), lw=2.6 if ours else 1.2, label=label)
        axes.axhline(goal, color="black", lw=1, ls=":", label="dense's final loss + 2%")
        axes.set(title=f"{run.ranks} ranks at {link}", xlabel="seconds", xscale="log")
        axes.set_ylim(0.96 * goal, 1.15 * goal)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:,g}")
        axes.tick_params(which="minor", labelbottom=False)
    figure.axes[0].set_ylabel("test loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=100)


def _goal(dense: list[tuple[float, float]]) -> float:
    return _MARGIN * dense[-1][1]
