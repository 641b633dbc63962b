"""Averaging the replicas when any one rank asks for it.

Averaging needs every rank, but scripts often evaluate or save on rank 0 alone, while the others
train on, wait in a barrier or exit. So while replicas differ, a thread on each rank asks the
others a few times a second whether one wants the mean, and contributes its weights if so.

On a GPU, the script's stream may be waiting for the very rank that asks. So the thread reads the
weights on a stream of its own, and averages them on the host.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from slimgrad.comm.mark import Mark
from slimgrad.comm.transport import Transport
from slimgrad.diagnostics.meter import Meter
from slimgrad.layout.buckets import Bucket

_HOST = torch.device("cpu")
_BEAT = 0.2  # Seconds.
_PATIENCE = 600  # Beats for which a request waits for the others to take the same step.


class Mean(NamedTuple):
    bucket: Bucket
    flat: torch.Tensor
    own: torch.Tensor | None  # This rank's share in it, if the mean is taken up later.

    def adopt(self) -> None:
        flat = self.flat.to(device := self.bucket.device)
        if self.own is not None:  # What the script has written since then stays.
            now = _read(self.bucket, device)
            flat = torch.where(now == self.own.to(device), flat, now)
        self.bucket.write(self.bucket.weights(), self.bucket.cut(flat))


class Progress(NamedTuple):
    """The last step that the optimizer is done with."""

    step: int
    buckets: list[Bucket]
    end: Mark

    @classmethod
    def now(cls, step: int, buckets: list[Bucket]) -> "Progress":
        return cls(step, buckets, Mark(bucket.device for bucket in buckets))


def mean_weights(
    buckets: list[Bucket],
    transport: Transport,
    name: str,
    for_later: bool = False,
    device: torch.device | None = None,
) -> list[Mean]:
    """Return the mean weights, and leave the replica as it is. All ranks call it."""
    means, pending = [], []
    for index, bucket in enumerate(buckets):
        flat = _read(bucket, device or bucket.device)
        means.append(Mean(bucket, flat, flat.clone() if for_later else None))
        pending.append(transport.all_reduce(f"{name}.{index}", flat))
    for wait in pending:
        wait().div_(transport.size)
    return means


class MeanService:
    """The thread. It ends after one mean."""

    def __init__(self, meter: Meter, progress: Callable[[], Progress]) -> None:
        self._meter, self._progress = meter, progress
        self._wake = threading.Event()
        self._wanted = self._leaving = self.contributing = False
        self._outcome: list[Mean] | Exception = RuntimeError(
            "the replicas could not be averaged: a rank ended within a step"
        )
        self._thread = threading.Thread(target=self._listen, name="slimgrad", daemon=True)
        self._thread.start()

    def collect(self) -> list[Mean]:
        """Ask for the mean, unless another rank has, and wait for it."""
        # The script's edits count, and may be queued behind a collective that needs our answer.
        queued = Mark(bucket.device for bucket in self._progress().buckets)
        while self._thread.is_alive() and not queued.is_reached():
            time.sleep(0.001)
        self._wanted = not self.contributing
        self._wake.set()
        self._thread.join()
        if isinstance(self._outcome, Exception):
            raise self._outcome  # As it is, since elastic Horovod knows a lost rank by its type.
        return self._outcome

    def stop(self) -> None:
        self._leaving = True
        self._wake.set()
        self._thread.join()

    def _listen(self) -> None:
        try:
            waited = 0
            while waited < _PATIENCE:
                self._wake.wait(_BEAT)
                self._wake.clear()
                wanted, leaving, steps = self._ask()
                # Nobody can take the next step without the rank that is waiting for the mean.
                if any(wanted) and len(set(steps)) == 1:
                    self.contributing = True
                    (_, buckets, end), later = self._progress(), not self._wanted
                    end.branch()
                    self._outcome = mean_weights(buckets, self._meter, "requested", later, _HOST)
                    return
                if any(leaving):
                    return
                waited += any(wanted)
            raise RuntimeError(
                "the replicas could not be averaged: the ranks are at different steps"
            )
        except Exception as error:  # It is raised in the script's thread, if that asks.
            self._outcome = error

    def _ask(self) -> list[list[int]]:
        transport = self._meter.transport  # Polls are not counted: their number depends on time.
        own = torch.tensor([self._wanted, self._leaving, self._progress().step], device=_HOST)
        sizes = [own.nbytes] * transport.size
        answers = transport.all_gather("beat", own.view(torch.uint8), sizes)()
        return answers.view(torch.int64).view(transport.size, -1).T.tolist()


def _read(bucket: Bucket, device: torch.device) -> torch.Tensor:
    flat = torch.empty(bucket.size, dtype=torch.float32, device=device)
    bucket.read(bucket.weights(), flat)
    return flat
