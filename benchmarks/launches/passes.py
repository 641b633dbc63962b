"""The passes over memory whose bytes and machine code are examined. Each has `BUCKET` entries."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.launches.rank import BUCKET, Rank
from slimgrad import kernels
from slimgrad.dropit import forms
from slimgrad.kernels.reference_softmax import ByRow
from slimgrad.plan.timing import Echo

# Prepares on a device, with so many times fewer entries, and returns what is measured.
Pass = Callable[[str, int], Callable[[], object]]

_TOKENS, _IMAGES = (-1, 256, 1024), (-1, 64, 64, 64)


def _encoding(device: str, shrink: int) -> Callable[[], object]:
    """From the gradients to the message, with the update of the residual."""
    rank = Rank("topk", Echo(2), buckets=1, device=device, shrink=shrink)
    for step in range(3):
        for parameter in rank.parameters:
            parameter.weights.grad.normal_()
        rank.steps(step < 2)
    return rank.backward


def _saved(
    form: Callable[..., object], shape: tuple[int, ...], device: str, shrink: int
) -> Callable[[], object]:
    x = torch.randn(BUCKET // shrink, device=device).bfloat16().view(shape)
    return lambda: form(x).restore()


def _with_means(device: str, shrink: int) -> Callable[[], object]:
    form = partial(forms.quantized, bits=4, channels=1, offsets=torch.zeros(64, device=device))
    return _saved(form, _IMAGES, device, shrink)


def _noise(device: str, shrink: int) -> Callable[[], object]:
    kept = torch.rand(BUCKET // shrink, device=device) > 0.1
    return lambda: forms.mask(kept, 1.0).restore()


def _maxima(device: str, shrink: int) -> Callable[[], object]:
    """The entries are those of the input, as in a ResNet."""
    x = torch.randn(BUCKET // shrink, device=device).view(_IMAGES)
    _, indices = torch.nn.functional.max_pool2d(x, 3, 2, 1, return_indices=True)
    return lambda: forms.places(indices, _IMAGES[2:], (3, 3), (2, 2), (1, 1), (1, 1)).restore()


def _softmax(device: str, shrink: int) -> Callable[[], object]:
    """What a cross-entropy does with a slice of the logits, forward and backward."""
    x = torch.randn(BUCKET // shrink, device=device).bfloat16().view(-1, 8192)
    places = torch.zeros(len(x), 1, dtype=torch.int64, device=device)

    def both() -> torch.Tensor:
        tops, sums = kernels.normalizers(x)
        return kernels.exponentials(x, 0, ByRow(tops, sums, places, sums), x.dtype)

    return both


def _largest(drop: float, fair: bool, features: int = -1) -> Callable[..., object]:
    return partial(forms.largest, features=features, drop=drop, dtype=torch.bfloat16, fair=fair)


ENCODING = "top-k's encoding"
FORMS: dict[str, Pass] = {
    "4 bits": partial(_saved, partial(forms.quantized, bits=4, dithered=True), _TOKENS),
    "8 bits": partial(_saved, partial(forms.quantized, bits=8), _TOKENS),
    "4 bits, BatchNorm's": _with_means,
    "dropout's mask": _noise,
    "max-pool's indices": _maxima,
    "mask": partial(_saved, partial(forms.mask, value=1.0), _TOKENS),
    **{
        f"drop={drop}, {select}": partial(_saved, _largest(drop, select == "fair"), _TOKENS)
        for drop in (0.9, 0.7)
        for select in ("fair", "paper")
    },
    "drop=0.9, fair, images": partial(_saved, _largest(0.9, True, -3), _IMAGES),
    "the head's softmax": _softmax,
}
PASSES: dict[str, Pass] = {ENCODING: _encoding, **FORMS}
