"""Noticing that the script has gone back to earlier weights, by a fingerprint of every step's.

A mask, a clamp or a running average also changes the weights between steps, but never makes them
those of an earlier step.
"""

import random
from collections.abc import Sequence

import torch

from slimgrad.kernels import readback
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.sample import Sample

_ENTRIES = 1 << 13  # Enough that a step at any usable density moves some.
_KEPT = 1 << 17  # Fingerprints, of which a step takes two.


class History:
    """All of it stays on the device."""

    def __init__(self) -> None:
        self._parameters: Sequence[Parameter] = ()
        self._seen: torch.Tensor | None = None
        self.optimizer_loaded = False  # Since the last reduction.
        self.forget()

    def follow(self, trained: Sequence[Parameter]) -> None:
        """It keeps its first sample, so that its fingerprints stay comparable."""
        if self._parameters and {p.held for p in trained} >= {p.held for p in self._parameters}:
            return
        self._parameters, self._sample = list(trained), Sample(trained, _ENTRIES)
        self._seen = None
        self.forget()

    def forget(self) -> None:
        """The method's state has been loaded, and belongs to whatever weights come next."""
        self._count = 0  # Ranks that have just joined know no earlier weights either.
        self._began: torch.Tensor | None = None  # As the last reduction found them.
        self._left: torch.Tensor | None = None  # As the last step or driver left them.

    @property
    def latest(self) -> torch.Tensor | None:
        """The fingerprint that this reduction has found."""
        return self._began

    def note(self) -> None:
        if self._began is not None:
            self._keep(left := self._fingerprint())
            self._left = left

    def went_back(self, now: torch.Tensor | None = None) -> torch.Tensor | None:
        """Return an int32 flag, or None if no step was taken. It changes nothing."""
        if self._left is None or self._began is None or self._seen is None:
            return None
        now = self._fingerprint() if now is None else now
        # Weights from before this process began are known by the optimizer that comes with them.
        # To be put back to the last step's start is what a frozen range of a tensor looks like.
        flag = now != self._left
        if not self.optimizer_loaded and readback.may_be_set(flag):
            flag &= (now != self._began) & (self._seen[: self._count] == now).any()
        return flag.int()

    def begin_step(self) -> torch.Tensor | None:
        """Call it in each reduction. Return what `went_back` does."""
        flag = None
        if self._parameters:
            flag = self.went_back(now := self._fingerprint())
            self._keep(now)
            self._began = self._left = now
        self.optimizer_loaded = False
        return flag

    def _fingerprint(self) -> torch.Tensor:
        parameters = self._parameters
        device = parameters[0].weights.device
        bits = self._sample.read(lambda i: parameters[i].weights.data, device).view(torch.int32)
        if self._seen is None or self._seen.device != device:
            self._seen, self._count = torch.empty(_KEPT, dtype=torch.int64, device=device), 0
            # A plain sum would miss two entries that move by the same amount, up and down.
            noise = bytearray(random.Random(0).randbytes(8 * _ENTRIES))
            self._factors = torch.frombuffer(noise, dtype=torch.int64)[: len(bits)].to(device)
        return (bits * self._factors).sum(0, keepdim=True)

    def _keep(self, fingerprint: torch.Tensor) -> None:
        assert self._seen is not None
        self._seen[self._count % _KEPT] = fingerprint[0]
        self._count += 1
