"""The table and the plot."""

from pathlib import Path
from statistics import mean, stdev

from matplotlib.figure import Figure

from benchmarks.convergence.catalog import TASKS
from benchmarks.convergence.studies import REFERENCES, Study
from benchmarks.convergence.training import ALONE, Run, momentum_in_effect
from benchmarks.harness import markdown
from benchmarks.journal import Result

Outcome = dict[str, dict[Run, Result]]
Row = dict[str, str]  # Cells, by their column's head.

_NAMES = {"none": "dense", ALONE: "one rank alone"}
_BYTES = "dense_bytes", "bytes_sent"


def _score(runs: dict[Run, Result]) -> tuple[float, float]:
    scores = [result["test"] for result in runs.values()]
    average = mean(scores)
    # The mean is NaN if a run diverged.
    return average, stdev(scores) if average == average and len(scores) > 1 else 0.0


def _total(runs: dict[Run, Result], key: str) -> float:
    return mean(result[key] for result in runs.values())


def gap_closed(score: float, dense: float, alone: float) -> str:
    return f"{(alone - score) / (alone - dense) + 0:.0%}" if alone != dense else ""


def title(study: Study) -> str:
    return TASKS[study.task].title + study.note


def rows(study: Study, outcome: Outcome) -> list[Row]:
    task, found = TASKS[study.task], []
    digits = 2 if task.best is max else 3
    dense, alone = (_score(outcome[spec])[0] for spec in REFERENCES)
    names = _NAMES | ({ALONE: "one node alone"} if study.node_size > 1 else {})
    for spec, runs in outcome.items():
        (score, spread), run, sent = _score(runs), next(iter(runs)), _total(runs, "bytes_sent")
        cells = {
            "spec": names.get(spec, f"`{spec}`"),
            task.unit: f"{score:.{digits}f}"
            + (f" ± {spread:.{digits}f}" if study.seeds > 1 else ""),
            "against dense": f"{score - dense:+.{digits}f}",
            "gap closed": gap_closed(score, dense, alone),
            "fewer bytes": f"{_total(runs, 'dense_bytes') / sent:,.0f}x" if sent else "",
            "rate": f"{run.rate:g}",
            "momentum": f"{momentum_in_effect(run.task, run.spec, run.momentum):g}",
        }
        found.append(cells)
    return found


def later_saving(runs: dict[Run, Result]) -> str:
    """After the first 100 steps, in which messages are larger."""
    dense, sent = (mean(r["later"][key] for r in runs.values()) for key in _BYTES)
    return f"{dense / sent:.{int(dense < 20 * sent)}f}x"


def table(rows: list[Row]) -> str:
    return markdown([*rows[0]], ([*row.values()] for row in rows))


def plot(outcomes: list[tuple[Study, Outcome]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8 * len(outcomes)), layout="constrained")
    panels = figure.subplots(len(outcomes), squeeze=False)[:, 0]
    for axes, (study, outcome) in zip(panels, outcomes, strict=True):
        for spec, style in zip(REFERENCES, "-:", strict=True):
            axes.axhline(_score(outcome[spec])[0], color="gray", ls=style, label=_NAMES[spec])
        for spec, runs in outcome.items():
            if spec != ALONE:
                look = {"color": "gray"} if spec == "none" else {"label": spec}
                look["marker"] = "os"[list(outcome).index(spec) > 11]  # There are ten colours.
                axes.errorbar(_total(runs, "bytes_sent"), *_score(runs), capsize=3, **look)
        axes.set(title=title(study), ylabel=TASKS[study.task].unit, xscale="log")
        axes.set_xlabel("bytes sent by one rank over the run")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    figure.savefig(path, dpi=100)
