"""The tables and the plots, from each part's raw results."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.convergence.catalog import TASKS
from benchmarks.harness import markdown
from benchmarks.link.contenders import LIMIT, OURS, WITH_ADAMW
from benchmarks.link.network import LINKS

Steps = dict[str, dict[str, Any]]  # Engine, model, link, contender.
Race = dict[str, dict[str, Any]]  # Each contender's setting and curve.


def draw(part: str, found: dict[str, Any], figures: Path) -> dict[str, str]:
    """Write the part's plot, and return its tables by name."""
    if part == "steps":
        _plot_steps(found["steps"], figures / "steps.png")
        return {
            "rates": _rates(found["rates"]),
            "steps": _step_times(found["steps"]),
            "plan": _errors(found["predicted"], found["steps"]),
        }
    if part == "accuracy":
        _plot_races(found, figures / "races.png")
        return {task: _time_to_accuracy(task, race) for task, race in found.items()}
    return {part: {"adamw": _with_adamw, "start-up": _start_up}[part](found)}


def _contenders(steps: Steps, model: str) -> list[tuple[str, str]]:
    names = ((engine, name) for engine in steps for name in steps[engine][model]["100 Mbit/s"])
    return [(engine, name) for engine, name in names if name not in (LIMIT, "seconds")]


def _rates(found: dict[str, float]) -> str:
    return markdown(
        ["link", *found], [["TCP, Mbit/s", *(f"{x / 1e6:,.0f}" for x in found.values())]]
    )


def _step_times(steps: Steps) -> str:
    models = list(next(iter(steps.values())))
    cases = [(model, link) for model in models for link in LINKS]
    rows = [[e, LIMIT, *(f"{steps[e][m][x]['seconds']:.2f} s" for m, x in cases)] for e in steps]
    for engine, name in _contenders(steps, models[0]):
        rows.append([engine, name, *(f"{steps[engine][m][x][name]:.2f}" for m, x in cases)])
    return markdown(["engine", "step over the limit", *map(", ".join, cases)], rows)


def _plot_steps(steps: Steps, path: Path) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    model, *_ = next(iter(steps.values()))
    names = _contenders(steps, model)[::-1]
    for axes, link in zip(figure.subplots(1, 2, sharey=True), LINKS, strict=False):
        ratios = [steps[engine][model][link][name] for engine, name in names]
        colours = ["tab:blue" if name in OURS else "silver" for _, name in names]
        axes.bar_label(axes.barh([" ".join(n) for n in names], ratios, color=colours), fmt=" %.2f")
        axes.axvline(1, color="black", lw=0.8)
        axes.margins(x=0.12)
        axes.set(title=f"{model}, 2 ranks, {link}", xlabel="step time over no communication")
    figure.savefig(path, dpi=100)


def _with_adamw(found: Steps) -> str:
    links, rows = list(next(iter(found.values()))), []
    for engine, own in found.items():
        rows.append([engine, LIMIT, *(f"{own[link]['seconds']:.2f} s" for link in links)])
        ratios = (f"{own[link][WITH_ADAMW]:.2f}" for link in links)
        rows.append([engine, f"`{WITH_ADAMW}`", *ratios])
    return markdown(["engine", "step over the limit", *links], rows)


def _errors(predicted: Steps, steps: Steps) -> str:
    cases = [(m, link) for m, links in next(iter(predicted.values())).items() for link in links]
    rows = []
    for engine, name in _contenders(predicted, cases[0][0]):
        ratios = (predicted[engine][m][x][name] / steps[engine][m][x][name] for m, x in cases)
        rows.append([engine, name, *(f"{round(100 * (ratio - 1)):+}%" for ratio in ratios)])
    return markdown(["engine", "error of the plan", *map(", ".join, cases)], rows)


def _goal(name: str, race: Race) -> float:
    dense = race["dense"]["curve"][-1][1]
    return dense - 0.5 if TASKS[name].best is max else dense * 1.02


def _time_to_accuracy(name: str, race: Race) -> str:
    task, goal, rows = TASKS[name], _goal(name, race), []
    for contender, run in race.items():
        times = (clock for clock, score in run["curve"] if task.best(score, goal) == score)
        (clock, score), setting = run["curve"][-1], "{:g}, {:g}".format(*run["setting"])
        reached = next((f"{time:.1f} s" for time in times), "never")
        rows.append([contender, setting, f"{score:.2f}", f"{clock:.1f} s", reached])
    return markdown([name, "rate, momentum", task.unit, "whole run", f"time to {goal:.2f}"], rows)


def _plot_races(races: dict[str, Race], path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (name, race) in zip(figure.subplots(1, 2), races.items(), strict=True):
        for contender, run in race.items():
            axes.plot(*zip(*run["curve"], strict=True), label=contender)
        axes.axhline(_goal(name, race), color="gray", ls=":")
        task = TASKS[name]
        axes.set(title=task.title, xlabel="seconds at 100 Mbit/s", ylabel=task.unit, xscale="log")
        axes.legend()
    figure.savefig(path, dpi=100)


def _start_up(found: dict[str, list[list[float]]]) -> str:
    best = {engine: map(min, tries) for engine, tries in found.items()}
    rows = [[e, f"{stock:.1f} s", f"{ours - stock:+.1f} s"] for e, (stock, ours) in best.items()]
    return markdown(["engine", "to the end of stock's first step", "with topk"], rows)
