"""CO3: conversion to a small float, entropy coding, and decayed error feedback."""

import math
from dataclasses import dataclass

import torch

from slimgrad import kernels
from slimgrad.config.settings import Between, Choice, Spec, setting
from slimgrad.kernels.operands import Exchange, Vector
from slimgrad.kernels.small_floats import BLOCK, SmallFloat, expand, round_to
from slimgrad.methods.opaque import Opaque, Sealed
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.work.gradient import GradientWork

_FORMATS = {"fp4": SmallFloat(exponent=2, mantissa=1), "fp8": SmallFloat(exponent=5, mantissa=2)}


@dataclass(frozen=True, kw_only=True)
class CO3Spec(Spec):
    method = "co3"
    decay: float = setting(0.7, Between(0, 1))
    values: str = setting("fp4", Choice(*_FORMATS))


class CO3(Opaque[CO3Spec]):
    """Chen, Hernandez and Rini, "CO3" (2022)::

        t = g + decay*e;   q = t, rounded;   e = t - q;   gradient = mean(q)

    `compress` and `expand` round in plain torch, on any device. A CPU has fused kernels for that.
    """

    spec_type = CO3Spec

    def __init__(self, spec: CO3Spec, optimizers: Optimizers) -> None:
        # These import numba, which takes a while, so only those who use it pay.
        from slimgrad.codecs import small_floats as codec
        from slimgrad.kernels.cpu import small_floats as fused

        super().__init__(spec, optimizers)
        self.decay, self._form = spec.decay, _FORMATS[spec.values]
        self._codec, self._fused = codec, fused

    def compress(self, a: Vector) -> tuple[torch.Tensor, torch.Tensor]:
        rounded = round_to(self._form, a, kernels.signs(a, BLOCK).scales)
        return self._codec.pack(self._form, rounded), expand(self._form, rounded, a)

    def expand(self, data: torch.Tensor, shape: Vector) -> torch.Tensor:
        return expand(self._form, self._codec.unpack(self._form, data, shape), shape)

    def extract(self, work: GradientWork, residual: Vector) -> Sealed:
        if residual.device.type != "cpu":
            return super().extract(work, residual)
        total = work.accumulate(residual, self.decay)
        rounded, peak = self._fused.extract(self._form, total)
        like = residual.parts[0]
        if math.isnan(peak):
            return Sealed(like.new_tensor([peak]), like.new_empty(0, dtype=torch.uint8))
        if not isinstance(total, Exchange):  # Else the kernel has amended the residual.
            sent = work.bucket.cut(like.new_empty(residual.size))
            self._fused.add(self._form, sent, rounded, 1.0, first=True)
            work.amend(residual, sent)
        return Sealed(like.new_tensor([peak]), self._codec.pack(self._form, rounded))

    def add(self, out: Vector, data: torch.Tensor, weight: float, first: bool) -> None:
        if out.device.type != "cpu":
            super().add(out, data, weight, first)
        else:
            rounded = self._codec.unpack(self._form, data, out)
            self._fused.add(self._form, out, rounded, weight, first)
