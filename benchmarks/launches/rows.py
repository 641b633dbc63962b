"""The rows of the table, and their targets."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from benchmarks.launches import sass, steps, traffic, whole_steps
from benchmarks.launches.device import Device, Launch
from benchmarks.launches.llamas import JOBS
from benchmarks.launches.passes import ENCODING, FORMS, PASSES
from benchmarks.launches.rank import BUCKET

RANKS = 2, 8, 64
_LIEC = "liec:period=1000"  # Its compressed steps.
_AUTO = "auto:ramp=0"  # As it runs after its first steps.
_METHODS = _AUTO, "topk", _LIEC, "momentum_delta"
_VARIANTS = (
    *("topk:two_way=true,values=int8", "topk:values=sign", "drift", "signsgd", "cser"),
    *("liec:period=1000,codec=topk", "momentum_delta:predictor=estk"),
    *(spec + steps.IN_BF16 for spec in (_AUTO, "topk")),
)
_WAITING = "topk", _LIEC, "momentum_delta", "signsgd", "drift", "cser", "local_steps", "none"
_STAGES = {2: "ZeRO 1 and 2", 3: "ZeRO 3"}
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Result(NamedTuple):
    measured: str
    met: bool
    details: Sequence[str] = ()


class Row(NamedTuple):
    what: str
    target: str  # Empty if it has none.
    measure: Callable[[], Result]


def _listed(numbers: Iterable[float]) -> str:
    return ", ".join(f"{round(number, 2):g}" for number in numbers)


def _lines(counts: steps.Counts) -> list[str]:
    shown = ((each, count) for each, count in counts.items() if abs(count) > 1e-9)
    return [f"{count:8.2f}  {each.kind:10} {each.name:28} {each.caller}" for each, count in shown]


def _operations(spec: str, stage: int = 0) -> Result:
    counts = [steps.operations(spec, ranks, stage) for ranks in RANKS]
    added, fixed = ([round(sum(pair[i].values()), 2) for pair in counts] for i in (0, 1))
    details = []
    for ranks, (bucket, step) in zip(RANKS, counts, strict=True):
        details += [f"a bucket, at {ranks} ranks", *_lines(bucket), "a step", *_lines(step)]
    # A shard has fewer tensors on more ranks, so the periodic norms differ by a fraction.
    served = added[spec.startswith("auto") :]  # On two ranks it has no server.
    met = max(added) <= 20 and max(added) - min(served) < 0.5
    return Result(f"{_listed(added)} (and {_listed(fixed)} a step)", met, details)


def _operations_by_owner(stage: int) -> Result:
    counts = [steps.operations_by_owner("auto:node_size=1", ranks, stage) for ranks in RANKS]
    return Result(_listed(counts), max(counts) <= 20)


def _waits(spec: str) -> Result:
    before, whole = steps.waits(spec, ranks=8)
    details = [*(f"before: {each}" for each in before), *(f"in all: {each}" for each in whole)]
    met = not before and len(whole) <= 2  # For who has stepped, and for the exchange.
    return Result(f"{len(before)} before, {len(whole)} in all", met, details)


def _collectives(stage: int) -> Result:
    counts = [steps.collectives("auto:node_size=1", ranks, stage) for ranks in RANKS]
    return Result(_listed(counts), max(counts) <= 2)


def _held(spec: str, stage: int = 0, scratch: bool = False) -> Result:
    """Tables have a row for each rank, so a little growth is no decoded message."""
    peaks = [steps.held(spec, ranks, stage, scratch) / 2**20 for ranks in RANKS]
    return Result(f"{_listed(peaks)} MiB", max(peaks) <= peaks[0] + 0.25)


@cache
def _recorded(name: str) -> tuple[list[Launch], steps.Counts, list[str]]:
    """Return a pass's launches, all its operations, and its waits."""
    launches: list[Launch] = []
    with Device(launches.append) as device:
        action = PASSES[name]("meta", 1)
        first, waited = len(device.operations), len(device.waits)
        launches.clear()
        action()
    return launches, dict(Counter(device.operations[first:])), device.waits[waited:]


_moved = cache(traffic.measure)


def _launches(name: str) -> Result:
    _, counts, waits = _recorded(name)
    total = sum(counts.values())
    return Result(f"{total}, {len(waits)} waits", total <= 6 and not waits, _lines(counts) + waits)


def _bytes(name: str, most: int, shrink: int) -> Result:
    moved, size = _moved(name, shrink), BUCKET // shrink
    total = sum(each.read + each.written for each in moved) / size
    details = [
        f"{each.name:28} reads {each.read / size:5.2f}, writes {each.written / size:5.2f}, "
        f"uncached {each.uncached / size:6.2f}"
        for each in moved
    ]
    return Result(f"{total:.2f}", total <= most, details)


def _machine_code(name: str, shrink: int) -> Result:
    """A kernel must have wide loads if it reads a byte an entry or more."""
    streaming = {each.name for each in _moved(name, shrink) if each.read >= BUCKET // shrink}
    launches = _recorded(name)[0]
    codes = dict.fromkeys(sass.examine(each, sm) for each in launches for sm in sass.CAPABILITIES)
    narrow = {code.name for code in codes if code.name in streaming and not code.wide_loads}
    spilling = {code.name for code in codes if code.spills}
    loads = f"narrow in {', '.join(sorted(narrow))}" if narrow else "128-bit"
    spills = f"spills in {', '.join(sorted(spilling))}" if spilling else "no spills"
    measured = f"{loads}, {spills}, {max(code.registers for code in codes)} registers"
    return Result(measured, not (narrow or spilling), [str(code) for code in codes])


def _python(job: str, dtype: torch.dtype) -> Result:
    milliseconds = 1000 * whole_steps.seconds(job, dtype)
    return Result(f"{milliseconds:.1f} ms", milliseconds <= 20)


def _whole_step(job: str, dtype: torch.dtype) -> Result:
    ours, dense = whole_steps.counted(job, dtype)
    launches, collectives = whole_steps.totals(ours)
    measured = f"{launches:.1f} and {collectives:g}"
    if dense:
        measured += " (and {:g} and {:g} in place of DDP's own)".format(*whole_steps.totals(dense))
    return Result(measured, launches <= 200 and collectives <= 40, _lines(ours))


def _step_rows(job: str, dtype: str) -> list[Row]:
    what, given = f"a step on 2 nodes of 8: {job}, {dtype}", (job, _TYPES[dtype])
    return [
        Row(f"Python in {what}", "20 ms", partial(_python, *given)),
        Row(f"queued in {what}", "200 launches, 40 collectives", partial(_whole_step, *given)),
    ]


def _pass_rows(label: str, name: str, most: int, shrink: int) -> list[Row]:
    return [
        Row(f"bytes an entry: {label}", str(most), partial(_bytes, name, most, shrink)),
        Row(f"SASS: {label}", "128-bit, no spills", partial(_machine_code, name, shrink)),
    ]


def table(shrink: int) -> list[Row]:
    """Bytes are counted on `shrink` times fewer entries."""
    return [
        *(row for job in JOBS for dtype in _TYPES for row in _step_rows(job, dtype)),
        *(Row(f"operations a bucket: {s}", "20, flat", partial(_operations, s)) for s in _METHODS),
        *(
            Row(f"operations an owner's bucket: {n}", "20", partial(_operations_by_owner, s))
            for s, n in _STAGES.items()
        ),
        *_pass_rows(ENCODING, ENCODING, 20, shrink),
        *(
            Row(f"host waits in a step: {spec}", "0 before the optimizer, 2", partial(_waits, spec))
            for spec in ("auto", "auto" + steps.IN_BF16)
        ),
        *(
            row
            for form in FORMS
            for row in (
                Row(f"launches: DropIT, {form}", "6, 0 waits", partial(_launches, form)),
                *_pass_rows(f"DropIT, {form}", form, 12, shrink),
            )
        ),
        *(
            Row(f"collectives a bucket: {n}", "2", partial(_collectives, s))
            for s, n in _STAGES.items()
        ),
        *(Row(f"decoded and held: {spec}", "flat", partial(_held, spec)) for spec in _METHODS),
        *(
            Row(f"decoded and held: {n}", "flat", partial(_held, "auto", s))
            for s, n in _STAGES.items()
        ),
        *(Row(f"other operations: {spec}", "", partial(_operations, spec)) for spec in _VARIANTS),
        Row(f"other operations: {ENCODING}", "", partial(_launches, ENCODING)),
        *(Row(f"other waits: {spec}", "", partial(_waits, spec)) for spec in _WAITING),
        Row("selection's scratch: topk", "", partial(_held, "topk", scratch=True)),
    ]
