"""The report, in Markdown: the machine, the targets, each result and each failure."""

import platform
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.gpu import kernels, steps
from benchmarks.gpu.launching import Results
from benchmarks.gpu.ranks import Case
from benchmarks.harness import markdown

_TITLES = {
    "kernels": "one tensor, against `e += g`",
    "steps": "a GPT's step for one rank of four, with the network taken out",
    "scaling": "the same step under DDP, with real messages",
}


def machine() -> dict[str, str]:
    """A broken installation is what a report is for, so no fact may stop it."""
    facts: dict[str, Callable[[], object]] = {
        "slimgrad": lambda: _version("slimgrad"),
        "commit": lambda: _output(
            "git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"
        ),
        "system": lambda: f"{platform.platform()}, Python {platform.python_version()}",
        "torch": lambda: f"{torch.__version__}, CUDA {torch.version.cuda}",
        "GPUs": _gpus,
        **{name: lambda name=name: _version(name) for name in ("triton", "deepspeed", "horovod")},
    }
    if torch.cuda.device_count():
        query = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        facts["driver"] = lambda: _output(*query).split()[0]
        facts["NCCL"] = lambda: ".".join(map(str, torch.cuda.nccl.version()))

    def attempt(fact: Callable[[], object]) -> str:
        try:
            return str(fact())
        except Exception as error:
            return f"unknown ({type(error).__name__})"

    return {name: attempt(fact) for name, fact in facts.items()}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10)
    return done.stdout.strip()


def _gpus() -> str:
    kinds = Counter(
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    )
    return "; ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "none"


def targets(results: Results) -> Iterator[tuple[str, str, str]]:
    """Give each target, its figure and its verdict."""

    def row(target: str, part: str, names: list[str], judge: Callable[..., tuple[str, bool]]):
        found = [results.findings.get(Case(part, name)) for name in names]
        if None in found:
            return target, "", "not measured"
        figure, met = judge(*(each.seconds for each in found))
        return target, figure, "met" if met else "missed"

    yield row(
        "encoding within 3x of `e += g`",
        "kernels",
        [kernels.ENCODING, kernels.ADDITION],
        lambda ours, addition: (f"{ours / addition:.1f}x", ours <= 3 * addition),
    )
    yield row(
        "encoding 5x faster than `torch.topk`",
        "kernels",
        [kernels.ENCODING, *kernels.PEERS],
        lambda ours, *peers: (f"{min(peers) / ours:.1f}x", 5 * ours <= min(peers)),
    )
    yield row(
        "`auto` adds under 5% to a step",
        "steps",
        [steps.AUTO, steps.STOCK],
        lambda ours, stock: (f"{ours / stock - 1:+.1%}", ours < 1.05 * stock),
    )
    yield row(
        "DropIT adds less than checkpointing",
        "steps",
        [steps.DROPIT, steps.CHECKPOINTING, steps.STOCK],
        lambda ours, peer, stock: (
            f"{ours / stock - 1:+.1%} against {peer / stock - 1:+.1%}",
            ours < peer,
        ),
    )


def _rows(cases: list[Case], results: Results) -> Iterator[tuple[str, str]]:
    first, unreached = results.findings.get(cases[0]), 0
    for case in cases:
        if case in results.failures:
            yield case.name, "**FAILED**"
        elif found := results.findings.get(case):
            time = [f"{1e3 * found.seconds:.3f} ms"] if found.seconds else []
            if time and first and first.seconds and first is not found:
                time.append(f"{found.seconds / first.seconds:.2f}x the first row")
            yield case.name, ", ".join(filter(None, [*time, found.line]))
        elif case in results.not_run:
            yield case.name, results.not_run[case]
        else:
            unreached += 1
    if unreached:
        yield f"{unreached} more", "not run, for lack of time"


def _table(header: tuple[str, ...], rows: Iterator[tuple[str, ...]]) -> str:
    return markdown(header, rows).removesuffix("\n")


def write(machine: dict[str, str], results: Results, binding: bool, seconds: float) -> str:
    passed, failed = len(results.findings), len(results.failures)
    left = sum(len(cases) for _, cases in results.planned.values()) - passed - failed
    blocks = [
        f"## `{' '.join(['python -m benchmarks.gpu', *sys.argv[1:]])}`",
        f"{passed} passed, {failed} failed and {left} not run, in {seconds:.0f} s."
        + " For those, raise `--minutes`, or choose with `--only`." * (left > 0),
        _table(("machine", ""), iter(machine.items())),
        "### Targets" + ", which are meant for a GPU and the full size" * (not binding),
        _table(("target", "measured", ""), targets(results)),
    ]
    for part, (ranks, cases) in results.planned.items():
        title = f"{part}: {_TITLES[part]}" if part in _TITLES else part
        blocks.append(f"### {title}" + f", on {ranks} ranks" * (ranks > 1))
        blocks.append(_table(("case", "result"), _rows(cases, results)))
    blocks += [f"### {part}: {why}" for part, why in results.absent.items()]
    blocks += [f"### FAILED {case}\n\n```\n{text}\n```" for case, text in results.failures.items()]
    stalls = (stall for stall in results.stalls.items() if results.is_open(stall[0]))
    blocks += [f"### STOPPED {case}\n\n```\n{text}\n```" for case, text in stalls]
    return "\n\n".join(blocks)
