"""The tables and the plots."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks.convergence.tasks import TASKS
from benchmarks.harness import markdown
from benchmarks.link.contenders import LIMIT, OURS, WITH_ADAMW
from benchmarks.link.network import LINKS
from slimgrad import parse_spec
from slimgrad.plan import compressed, prediction, stock
from slimgrad.plan.job import Job

Steps = dict[str, dict[str, Any]]  # Engine, model, link, contender.


def _print(header: list[str], rows: list[list[str]]) -> None:
    print(markdown(header, rows), flush=True)


def _contenders(steps: Steps, model: str) -> list[tuple[str, str]]:
    names = ((engine, name) for engine in steps for name in steps[engine][model]["unshaped"])
    return [(engine, name) for engine, name in names if name not in (LIMIT, "seconds")]


def rates(found: dict[str, float]) -> None:
    _print(["link", "plain TCP"], [[link, f"{x / 1e6:,.0f} Mbit/s"] for link, x in found.items()])


def step_times(steps: Steps, out: Path) -> None:
    models = list(next(iter(steps.values())))
    cases = [(model, link) for model in models for link in LINKS]
    rows = [[e, LIMIT, *(f"{steps[e][m][x]['seconds']:.2f} s" for m, x in cases)] for e in steps]
    for engine, name in _contenders(steps, models[0]):
        rows.append([engine, name, *(f"{steps[engine][m][x][name]:.2f}" for m, x in cases)])
    _print(["engine", "step over the limit", *(", ".join(case) for case in cases)], rows)

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    names = _contenders(steps, models[0])[::-1]
    for axes, link in zip(figure.subplots(1, 2, sharey=True), LINKS, strict=False):
        ratios = [steps[engine][models[0]][link][name] for engine, name in names]
        colours = ["tab:blue" if name in OURS else "silver" for _, name in names]
        axes.bar_label(axes.barh([" ".join(n) for n in names], ratios, color=colours), fmt=" %.2f")
        axes.axvline(1, color="black", lw=0.8)
        axes.margins(x=0.12)
        axes.set(title=f"{models[0]}, 2 ranks, {link}", xlabel="step time over no communication")
    figure.savefig(out / "steps.png", dpi=100)


def with_adamw(found: Steps) -> None:
    links, rows = list(next(iter(found.values()))), []
    for engine, own in found.items():
        rows.append([engine, LIMIT, *(f"{own[link]['seconds']:.2f} s" for link in links)])
        for spec in dict.fromkeys(spec for specs in WITH_ADAMW.values() for spec in specs):
            cells = (f"{own[link][spec]:.2f}" if spec in own[link] else "" for link in links)
            rows.append([engine, f"`{spec}`", *cells])
    _print(["engine", "step over the limit", *links], rows)


def predictions(steps: Steps) -> None:
    """What slimgrad.plan predicts, over what was measured."""
    torch.set_num_threads(1)
    models = list(next(iter(steps.values())))
    cases = [(model, link) for model in models for link, bits in LINKS.items() if bits]
    costs, rows = {}, []
    for model in models:
        job = Job(next(iter(steps.values()))[model]["parameters"], 2, optimizer="sgd")
        for name in ("dense", "fp16", "bf16"):
            costs[model, name] = stock.dense(job, "cpu", half=name != "dense")
        for name in OURS:
            costs[model, name] = compressed.cost(parse_spec(name), job, "cpu")
    for engine, name in _contenders(steps, models[0]):
        if (models[0], name) in costs:
            rows.append([engine, name])
            for model, link in cases:
                found = steps[engine][model][link]
                setting = prediction.Setting(
                    found["seconds"], LINKS[link], 50e-6, engine != "DeepSpeed"
                )
                predicted = prediction.step_time(costs[model, name], setting) / found["seconds"]
                rows[-1].append(f"{predicted / found[name] - 1:+.0%}")
    _print(["engine", "error of the plan", *(", ".join(case) for case in cases)], rows)


def time_to_accuracy(races: dict[str, dict[str, Any]], out: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (name, found) in zip(figure.subplots(1, 2), races.items(), strict=True):
        task, dense, rows = TASKS[name], found["dense"]["curve"][-1][1], []
        goal = dense - 0.5 if task.best is max else dense * 1.02
        for contender, run in found.items():
            times = (clock for clock, score in run["curve"] if task.best(score, goal) == score)
            (clock, score), setting = run["curve"][-1], "{:g}, {:g}".format(*run["setting"])
            reached = next((f"{time:.1f} s" for time in times), "never")
            rows.append([contender, setting, f"{score:.2f}", f"{clock:.1f} s", reached])
            axes.plot(*zip(*run["curve"], strict=True), label=contender)
        _print([name, "rate, momentum", task.unit, "whole run", f"time to {goal:.2f}"], rows)
        axes.axhline(goal, color="gray", ls=":")
        axes.set(title=task.title, xlabel="seconds at 100 Mbit/s", ylabel=task.unit, xscale="log")
        axes.legend()
    figure.savefig(out / "races.png", dpi=100)


def start_up(found: dict[str, list[float]]) -> None:
    rows = [
        [engine, f"{stock:.1f} s", f"{ours - stock:+.1f} s"]
        for engine, (stock, ours) in found.items()
    ]
    _print(["engine", "to the end of stock's first step", "with topk"], rows)
