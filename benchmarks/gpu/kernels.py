"""The kernels' results against the reference, and their time on one large tensor."""

import importlib
import statistics
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu.ranks import Finding, Job
from benchmarks.harness import ENTRIES
from benchmarks.speed import BUCKET, STEP_SPECS, torch_topk
from slimgrad.dropit import forms
from slimgrad.kernels import selfcheck
from slimgrad.plan.timing import Echo, Rank, seconds

ADDITION, ENCODING = "`e += g`", "add, select and encode"
PEERS = {"`torch.topk`, by bucket": BUCKET, "`torch.topk`, at once": ENTRIES}

Clock = Callable[[Callable[[], object]], float]
_HEAD_START = 40_000_000  # Cycles, about 20 ms.


def equal_the_reference(job: Job, large: bool = False) -> str:
    backend = importlib.import_module(f"slimgrad.kernels.{job.device.type}")
    sizes = (1003, 5, 300) if job.small else (1_000_003, 5, 300_000)
    more = (sizes, (torch.bfloat16, torch.half)) if large else ()
    selfcheck.compare(backend, job.device, *more)
    return "bit for bit"


def _noise(job: Job) -> torch.Tensor:
    return torch.randn(10_240 if job.small else ENTRIES, device=job.device)


def _median(timer: Callable[[], float]) -> float:
    return statistics.median([timer() for _ in range(23)][8:])


def _in_the_stream(action: Callable[[], object]) -> float:
    """The time without the launches, as when the host is ahead of a backward pass."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START)
    start.record()
    action()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _timed(job: Job, timer: Callable[[Clock], float]) -> Finding:
    taken, line = _median(partial(timer, seconds)), ""
    if job.device.type == "cuda":
        line = f"{1e3 * _median(partial(timer, _in_the_stream)):.3f} ms with the host ahead"
    return Finding(line, taken)


def addition(job: Job) -> Finding:
    e, g = _noise(job), _noise(job)
    # Many in a row, since one is hardly longer than the wait for the device.
    taken = _median(lambda: seconds(lambda: [e.add_(g) for _ in range(20)])) / 20
    return Finding(f"{len(g):,} entries", taken)


def peer(bucket: int, job: Job) -> Finding:
    action = partial(torch_topk, _noise(job), _noise(job), 0.01, bucket)
    return _timed(job, lambda clock: clock(action))


def _rank(spec: str, job: Job) -> Rank:
    optimizer = "adamw" if spec.startswith("auto") else "sgd"
    return Rank(spec, Echo(4), [len(_noise(job))], job.device.type, optimizer)


def encoding(spec: str, job: Job) -> Finding:
    rank = _rank(spec, job)

    def timer(clock: Clock) -> float:
        rank.gradient.normal_()
        taken, step = clock(rank.send), rank.synchronizer.step
        step.finish()
        step.before_update()
        step.after_update()
        return taken

    return _timed(job, timer)


def whole_step(spec: str, job: Job) -> Finding:
    rank = _rank(spec, job)
    return Finding("", _median(lambda: sum(rank.step(_noise(job)))))


def there_and_back(form: Callable[..., forms.Stored], settings: tuple, job: Job) -> Finding:
    narrow = _noise(job).bfloat16().view(-1, 1024)
    return _timed(job, lambda clock: clock(lambda: form(narrow, *settings).restore()))


_FORMS = {
    "DropIT at 0.9": (forms.largest, (-1, 0.9, torch.bfloat16, True)),
    "a mask": (forms.mask, (1.0,)),
    "4 bits": (forms.quantized, (4,)),
}
CASES = {
    ADDITION: addition,
    "the self-check": equal_the_reference,
    ENCODING: partial(encoding, "topk"),
    **{name: partial(peer, bucket) for name, bucket in PEERS.items()},
    "the self-check on large and narrow tensors": partial(equal_the_reference, large=True),
    f"{ENCODING}, in one bucket": partial(encoding, f"topk:bucket_size={ENTRIES}"),
    **{f"bf16, stored and restored: {k}": partial(there_and_back, *v) for k, v in _FORMS.items()},
    **{
        f"whole step at 4 ranks, `{spec.removesuffix(',period=1e6')}`": partial(whole_step, spec)
        for spec in ("auto:ramp=0", *STEP_SPECS)
        if spec != "co3"  # Its entropy coder runs on the host.
    },
}
