"""The studies as the docs show them."""

from pathlib import Path

from benchmarks.convergence import report
from benchmarks.convergence.studies import GROUPS, LOCAL, STUDIES
from benchmarks.convergence.sweep import Sweep
from benchmarks.harness import markdown
from benchmarks.journal import Journal
from benchmarks.records import PUBLISHED

JOURNAL = PUBLISHED / "convergence.jsonl"
_PLOTTED = "cnn", "gpt"
_JOBS = {"llama": "bytes", "tied": "words", "vit": "ViT", "lora150": "LoRA", "experts": "experts"}


def draw(figures: Path) -> dict[str, str]:
    outcomes = dict(zip(STUDIES, Sweep(Journal(JOURNAL)).run(STUDIES.values()), strict=True))
    report.plot([(STUDIES[name], outcomes[name]) for name in _PLOTTED], figures / "convergence.png")
    rows = {name: report.rows(STUDIES[name], outcome) for name, outcome in outcomes.items()}
    grouped = [name for group in GROUPS.values() for name in group]
    return {name: report.table(rows[name]) for name in rows if name not in grouped} | {
        "jobs": _by_job({name: rows[name] for name in GROUPS["jobs"]}),
        "ranks": _by_ranks({STUDIES[name].ranks: rows[name] for name in GROUPS["ranks"]}),
        "optimizers": _by_optimizer({name: outcomes[name] for name in GROUPS["optimizers"]}),
        "local": _with_local_steps({name: outcomes[name] for name in GROUPS["local"]}),
    }


def _by_job(studies: dict[str, list[report.Row]]) -> str:
    lines = []
    for name, (dense, alone, ours, drift) in studies.items():
        losses = (row["test loss"] for row in (dense, alone, ours))
        others = ours["gap closed"], ours["fewer bytes"], drift["gap closed"], ours["rate"]
        lines.append([report.title(STUDIES[name]).removesuffix(", AdamW"), *losses, *others])
    head = ["gap closed", "fewer bytes", "gap closed by `drift`", "rate"]
    return markdown(["job", "dense", "one rank alone", "`auto`", *head], lines)


def _with_local_steps(outcomes: dict[str, report.Outcome]) -> str:
    lines = []
    for name, outcome in outcomes.items():
        dense, alone, *ours = report.rows(STUDIES[name], outcome)
        line = [report.title(STUDIES[name]).removesuffix(", AdamW")]
        line += dense["test loss"], alone["test loss"]
        for spec, row in zip(LOCAL, ours, strict=True):
            line += row["test loss"], f"{row['gap closed']} on {report.later_saving(outcome[spec])}"
        lines.append(line)
    head = [each for spec in LOCAL for each in (f"`{spec.partition(':')[2]}`", "gap closed")]
    return markdown(["job", "dense", "one rank alone", *head], lines)


def _by_ranks(studies: dict[int, list[report.Row]]) -> str:
    head = ["spec", "test loss", "gap closed", "fewer bytes", "rate", "momentum"]
    lines = [
        [str(ranks), *(row[key] for key in head)]
        for ranks, (dense, _, *others) in studies.items()
        for row in (dense, *others)
    ]
    alone = next(iter(studies.values()))[1]
    return markdown(["ranks", *head], [["1", *(alone[key] for key in head)], *lines])


def _by_optimizer(outcomes: dict[str, report.Outcome]) -> str:
    lines = []
    for name, outcome in outcomes.items():
        (job, optimizer), specs = name.split(", "), list(outcome)[2:]
        dense, alone, *ours = report.rows(STUDIES[name], outcome)
        for spec, row in zip(specs, ours, strict=True):
            note = "" if spec == "auto" else ", with the spec for any other"
            losses = (each["test loss"] for each in (dense, alone, row))
            figures = row["gap closed"], report.later_saving(outcome[spec]), row["rate"]
            lines.append([optimizer + note, _JOBS[job], *losses, *figures])
    head = ["dense", "one rank alone", "`auto`", "gap closed", "fewer bytes", "rate"]
    return markdown(["optimizer", "job", *head], lines)
