"""Averaging the replicas when any one rank asks for it.

Averaging needs every rank, but scripts often evaluate or save on rank 0 alone, while the others
train on, wait in a barrier or exit. So while replicas differ, a thread on each rank asks the
others a few times a second whether one wants the mean, and contributes its weights if so.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

from slimgrad.comm.transport import Transport
from slimgrad.diagnostics.meter import Meter
from slimgrad.layout.buckets import Bucket

_BEAT = 0.2  # Seconds.
_PATIENCE = 600  # Beats for which a request waits for the others to take the same step.


class Mean(NamedTuple):
    bucket: Bucket
    flat: torch.Tensor
    own: torch.Tensor | None  # This rank's share in it, if the mean is taken up later.

    def adopt(self) -> None:
        flat = self.flat
        if self.own is not None:  # What the script has written since then stays.
            now = _read(self.bucket)
            flat = torch.where(now == self.own, flat, now)
        self.bucket.write(self.bucket.weights(), self.bucket.cut(flat))


def mean_weights(
    buckets: list[Bucket], transport: Transport, name: str, for_later: bool = False
) -> list[Mean]:
    """Return the mean weights, and leave the replica as it is. All ranks call it."""
    means, pending = [], []
    for index, bucket in enumerate(buckets):
        flat = _read(bucket)
        means.append(Mean(bucket, flat, flat.clone() if for_later else None))
        pending.append(transport.all_reduce(f"{name}.{index}", flat))
    for wait in pending:
        wait().div_(transport.size)
    return means


class Listener:
    """The thread. It ends after one mean. `progress` gives the last step, and its buckets."""

    def __init__(self, meter: Meter, progress: Callable[[], tuple[int, list[Bucket]]]) -> None:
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
                    buckets, later = self._progress()[1], not self._wanted
                    self._outcome = mean_weights(buckets, self._meter, "requested", later)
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
        transport = self._meter.transport  # Votes are not counted: their number depends on time.
        vote = torch.tensor([self._wanted, self._leaving, self._progress()[0]], device="cpu")
        sizes = [vote.nbytes] * transport.size
        votes = transport.all_gather("beat", vote.view(torch.uint8), sizes)()
        return votes.view(torch.int64).view(transport.size, -1).T.tolist()


def _read(bucket: Bucket) -> torch.Tensor:
    flat = torch.empty(bucket.size, dtype=torch.float32, device=bucket.device)
    bucket.read(bucket.weights(), flat)
    return flat
