"""The order in which `thin` keeps entries, in plain torch.

A rank is the bits of an fp32 magnitude. These are nearly its logarithm, so adding to them scales
it, and every backend gets the same sums in any order.

A line is a sample or a feature, and its level is the mean logarithm of its finite entries that are
not zero. Unlike a peak, that is not set by one large entry. Where the lines of an axis differ by
more than chance explains, the fair rule shifts each to the level of the whole tensor. A line's
peak also ranks above all other finite entries, so that no line is left empty.
"""

import torch

from slimgrad.kernels.operands import IndexCode
from slimgrad.kernels.tiles import INFINITY

LEVEL_SHIFT = 19  # Levels are in sixteenths of an octave.
# A line of n entries is off by chance if its gap squared, times n, is within these limits. For
# Gaussian entries they are 6 and 2 standard deviations.
SURE, LIKELY = 160**2, 48**2
LEAST_GAP, MOST_GAP = 12, 1023
# Short lines can still show together that they differ. With n counted up to POOLED, chance gives
# each about 660. These means call for keeping the peaks, and for shifts.
POOLED, SOMEWHAT, WIDELY = 32, 1400, 5300
# These are bf16 numbers, so that the ranks of bf16 entries have 16 bits.
LOWEST, HIGHEST, PEAK = 0x10000, 0x7F7E0000, 0x7F7F0000
NO_PEAK = 0x7FFFFFFF
GOLDEN = 0x61C88647  # Its multiples spread evenly over 32 bits.
# After the index code, a word for each chunk but the first counts the entries that are kept before
# it. A GPU can then restore all chunks at once.
CHUNK = 8192

# Whether an axis keeps its lines' peaks.
NEVER, IF_UNEVEN, ALWAYS = range(3)
_OTHERS = {0: (1, 2, 3), 2: (0, 1, 3)}


def run_length(x: torch.Tensor) -> int:
    """A run is the innermost dimension that counts. It lies within one sample."""
    return x.shape[3] if x.shape[3] > 1 else x.shape[2]


def odds(code: IndexCode) -> int:
    """Of 2**16 entries that tie for a line's peak, so many count as it: less than its share."""
    return (code.count * 3 << 14) // code.size


def guard(x: torch.Tensor, code: IndexCode, axis: int) -> int:
    """In like units, a line with a share of 12 entries is all but sure to keep its peak anyway."""
    if code.count < 2 * (x.shape[0] + x.shape[2]):
        return NEVER
    return ALWAYS if code.count >= 12 * x.shape[axis] else IF_UNEVEN


def fair_ranks(x: torch.Tensor, keys: torch.Tensor, code: IndexCode) -> torch.Tensor:
    """Take the magnitudes' bits, as int64 in the shape of x."""
    used = (keys > 0) & (keys < INFINITY)
    levels = (keys >> LEVEL_SHIFT) * used
    level = levels.sum() // used.sum().clamp(min=1)
    index, length = torch.arange(code.size, device=x.device).view(x.shape), run_length(x)
    lucky = ((index // length + index % length) * GOLDEN >> 16 & 0xFFFF) < odds(code)
    marks, shifted, uneven = (keys & ~1 | lucky) * used, keys, used.new_zeros(())
    for others in _OTHERS.values():
        counts = used.sum(others, keepdim=True)
        gaps = level - levels.sum(others, keepdim=True) // counts.clamp(min=1)
        gaps = gaps.clamp(-MOST_GAP, MOST_GAP)
        pooled, lines = (gaps**2 * counts.clamp(max=POOLED)).sum() - SURE, counts.count_nonzero()
        differ = ((gaps.abs() >= LEAST_GAP) & (gaps**2 * counts > SURE)).any()
        differ |= pooled > WIDELY * lines
        shifted = shifted + (gaps << LEVEL_SHIFT) * (differ & (gaps**2 * counts > LIKELY))
        uneven |= differ | (pooled > SOMEWHAT * lines)
    peak = torch.zeros_like(used)
    for axis, others in _OTHERS.items():
        guarded = uneven + guard(x, code, axis) >= ALWAYS
        peak |= guarded & (marks == marks.amax(others, keepdim=True))
    shifted = shifted.clamp(max=HIGHEST).maximum(keys.clamp(max=LOWEST))
    return shifted.masked_fill(peak, PEAK).where(used, keys)


def spread(turn: torch.Tensor, wanted: torch.Tensor, ties: torch.Tensor) -> torch.Tensor:
    """Flag `wanted` of the ties, at even steps. Each 64 are shuffled, to fit no row length."""
    shuffle = (turn >> 6) * GOLDEN >> 26 & 63
    return (turn ^ shuffle * (turn < ties & ~63)) * wanted % ties < wanted


def choose(x: torch.Tensor, code: IndexCode, fair: bool) -> torch.Tensor:
    """Return the rising indices of the entries to keep."""
    keys = (x.float().view(torch.int32) & 0x7FFFFFFF).long()
    ranks = (fair_ranks(x, keys, code) if fair else keys).flatten()
    cutoff = ranks.topk(code.count, sorted=False).values.min()
    above, tied = ranks > cutoff, ranks == cutoff
    turn, wanted = tied.cumsum(0) - 1, code.count - above.sum()
    taken = turn < wanted
    if fair:  # It does not matter which zeros are kept.
        taken = spread(turn, wanted, tied.sum()).where(cutoff > 0, taken)
    return (above | tied & taken).nonzero().flatten()


def words_of(code: IndexCode) -> int:
    """Return the words that `thin` gives."""
    return code.words and code.words + (code.size - 1) // CHUNK


def with_starts(words: torch.Tensor, indices: torch.Tensor, code: IndexCode) -> torch.Tensor:
    origins = torch.arange(0, code.size, CHUNK, dtype=indices.dtype, device=indices.device)
    return torch.cat([words, torch.searchsorted(indices, origins[1:])])


def check(x: torch.Tensor, code: IndexCode) -> None:
    if x.dim() != 4 or not x.is_contiguous() or not x.numel() == code.size <= 1 << 30:
        raise ValueError(f"expected {code.size} contiguous entries in 4 dimensions, 2**30 at most")


def check_kept(words: torch.Tensor, values: torch.Tensor, code: IndexCode) -> None:
    shapes = (words_of(code),), (code.count,)
    if (words.shape, values.shape) != shapes or words.dtype != torch.int64:
        raise ValueError(f"the packed tensor does not hold {code.count} of {code.size} entries")
