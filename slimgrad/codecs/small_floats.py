"""Messages of small floats: the blocks' scales, and then the codes under an entropy code.

The entropy coder runs on the host, so a GPU trades one byte an entry with it.
"""

import numpy as np
import torch

from slimgrad.errors import MessageError
from slimgrad.kernels.cpu import entropy
from slimgrad.kernels.cpu.small_floats import pair, unpair
from slimgrad.kernels.operands import Vector
from slimgrad.kernels.small_floats import MOST_SCALE, Rounded, SmallFloat, block_lengths

# Coding pairs halves the work. From this many codes on, their larger table costs under 1%.
_PAIRED_FROM = 1 << 17
_MOST_BITS = int(torch.tensor(MOST_SCALE, device="cpu").bfloat16().view(torch.int16))


def pack(form: SmallFloat, rounded: Rounded) -> torch.Tensor:
    codes, scales = rounded.codes.cpu().numpy(), rounded.scales.cpu().view(torch.int16).numpy()
    width, count = _symbols(form, len(codes))
    symbols = np.empty(count, np.uint8)
    # Copies of a code fill the last round, since a new symbol would cost more.
    symbols[len(codes) // width :] = codes[-1:]
    if width == 2:
        pair(codes, symbols)
    else:
        symbols[: len(codes)] = codes
    data = np.concatenate([scales.view(np.uint8), *entropy.encode(symbols)])
    return torch.from_numpy(data).to(rounded.codes.device)


def unpack(form: SmallFloat, message: torch.Tensor, shape: Vector) -> Rounded:
    data, lengths = message.cpu().contiguous().numpy(), block_lengths(shape)
    if len(data) < 2 * len(lengths):
        raise MessageError(f"a message of {len(data)} bytes cannot hold {len(lengths)} scales")
    scales = data[: 2 * len(lengths)].view(np.int16).copy()
    if (scales.view(np.uint16) > _MOST_BITS).any():
        raise MessageError("a message has a scale that is negative, too large or NaN")
    size = int(lengths[scales != 0].sum())
    width, count = _symbols(form, size)
    codes = symbols = entropy.decode(data[scales.nbytes :], count)
    if width == 2:
        unpair(symbols, codes := np.empty(2 * count, np.uint8))
    columns = torch.from_numpy(codes[:size]), torch.from_numpy(scales).view(torch.bfloat16)
    return Rounded(*(column.to(shape.device) for column in columns))


def _symbols(form: SmallFloat, codes: int) -> tuple[int, int]:
    """Return how many codes a symbol holds, and the number of symbols."""
    width = 2 if sum(form) < 4 and codes >= _PAIRED_FROM else 1
    return width, (codes + -codes % (width * entropy.ROUND)) // width
