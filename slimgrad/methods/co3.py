"""CO3: conversion to a small float, entropy coding, and decayed error feedback."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slimgrad import kernels
from slimgrad.codecs.values import FORMATS
from slimgrad.config.settings import Between, Choice, Spec, setting
from slimgrad.errors import ConfigError, MessageError
from slimgrad.kernels.operands import Vector, ceil_div
from slimgrad.methods.opaque import Opaque
from slimgrad.optimizer.ensemble import Optimizers

_BLOCK = 1024  # Entries that share a scale: their mean magnitude.
_FORMATS = {"fp4": (2, 1), "fp8": (5, 2)}  # Bits of exponent and of mantissa.


@dataclass(frozen=True, kw_only=True)
class CO3Spec(Spec):
    method = "co3"
    decay: float = setting(0.7, Between(0, 1))
    values: str = setting("fp4", Choice(*_FORMATS))


class CO3(Opaque[CO3Spec]):
    """Chen, Hernandez and Rini, "CO3" (2022)::

        t = g + decay*e;   q = t, rounded;   e = t - q;   gradient = mean(q)

    A message holds which levels occur and how often, the levels under an ANS code, and the scales.
    """

    spec_type = CO3Spec

    def __init__(self, spec: CO3Spec, optimizers: Optimizers) -> None:
        super().__init__(spec, optimizers)
        try:
            self._stream = importlib.import_module("constriction").stream
        except ImportError:
            raise ConfigError("co3 needs an entropy coder. Run: pip install constriction") from None
        self.decay, self._levels = spec.decay, _levels(*_FORMATS[spec.values])
        # Every boundary between levels is a bf16 number, so a value's upper half decides.
        halves = (np.arange(1 << 15, dtype=np.int32) << 16).view(np.float32)
        zero = len(self._levels) // 2
        steps = np.searchsorted(
            (self._levels[zero:-1] + self._levels[zero + 1 :]) / 2, halves, "right"
        )
        self._nearest = np.concatenate([zero + steps, zero - steps]).astype(np.int32)

    def compress(self, a: Vector) -> tuple[torch.Tensor, torch.Tensor]:
        # Within these limits, neither a quotient nor a product is infinite.
        means = kernels.signs(a, _BLOCK).scales.clamp(1e-30, 1e33).cpu()
        scales = FORMATS["bf16"].encode(means)
        spread = _spread(scales, a)
        symbols = self._nearest.take((a.joined().cpu().numpy() / spread).view(np.uint16)[1::2])
        counts = np.bincount(symbols, minlength=len(self._levels)).astype(np.uint32)
        coder = self._stream.stack.AnsCoder()
        coder.encode_reverse(symbols, self._model(counts))
        present = np.packbits(np.pad(counts > 0, (0, -len(counts) % 32)))
        sections = present, counts[counts > 0], coder.get_compressed(), scales.numpy()
        data = np.concatenate([section.view(np.uint8) for section in sections])
        rounded = torch.from_numpy(self._levels.take(symbols) * spread)
        return torch.from_numpy(data).to(a.device), rounded.to(a.device)

    def expand(self, data: torch.Tensor, shape: Vector) -> torch.Tensor:
        head, tail = (
            4 * ceil_div(len(self._levels), 32),
            2 * sum(ceil_div(size, _BLOCK) for size in shape.sizes),
        )
        data, counts = data.cpu(), np.zeros(len(self._levels), np.uint32)
        try:
            present = np.unpackbits(data[:head].numpy(), count=len(counts)).nonzero()[0]
            counts[present], words = np.split(
                data[head:-tail].numpy().view(np.uint32), [len(present)]
            )
            if counts.sum() != shape.size:
                raise ValueError(f"it counts {counts.sum()} entries")
            symbols = self._stream.stack.AnsCoder(words).decode(self._model(counts), shape.size)
        except ValueError as error:
            raise MessageError(f"a message does not hold {shape.size} levels: {error}") from None
        rounded = self._levels.take(symbols) * _spread(data[-tail:], shape)
        return torch.from_numpy(rounded).to(shape.device)

    def _model(self, counts: np.ndarray) -> Any:
        return self._stream.model.Categorical(counts.astype(np.float64), perfect=False)


def _levels(exponent: int, mantissa: int) -> np.ndarray:
    """Return the values of a float with these bits and with subnormals, in rising order."""
    powers, fractions = np.divmod(np.arange(1 << exponent + mantissa), 1 << mantissa)
    bias = (1 << exponent - 1) - 1
    magnitudes = ((powers > 0) + fractions / (1 << mantissa)) * 2.0 ** (powers.clip(1) - bias)
    return np.concatenate([-magnitudes[:0:-1], magnitudes]).astype(np.float32)


def _spread(scales: torch.Tensor, shape: Vector) -> np.ndarray:
    """Give each entry its block's scale. Each parameter starts a new block."""
    lengths = [np.minimum(size - np.arange(0, size, _BLOCK), _BLOCK) for size in shape.sizes]
    return FORMATS["bf16"].decode(scales, len(scales) // 2).numpy().repeat(np.concatenate(lengths))
