"""`adam_residual` and `drift` by block as docs/methods.md writes them, under Adam.

Tensors are flat, in the order of a bucket. Nothing here uses slimgrad's kernels or state.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch.nn.functional import pad


class Adam(NamedTuple):
    rates: list
    second: float = 0.99
    eps: float = 1e-3
    weight_decay: float = 0.1
    coupled: bool = False
    amsgrad: bool = False


def picks(x, group, damping):
    """C of one block."""
    lines = pad(x, (0, 64 * group - len(x))).view(group, 64)
    place = lines.abs().argmax(0, keepdim=True)
    best, mean = lines.gather(0, place), 0
    for _ in range(3):
        kept = best.abs() > mean / 2
        mean = best[kept].abs().sum() / max(kept.sum(), 1)
    sent = best.sign() * kept * (damping * mean).bfloat16().float()
    return torch.zeros_like(lines).scatter(0, place, sent).flatten()[: len(x)]


def compress(x, edges, group, damping=1.0):
    blocks = (block for a, b in pairwise(edges) for block in x[a:b].split(64 * group) if b > a)
    return torch.cat([picks(block, group, damping) for block in blocks])


def row_means(v, shapes, ranges):
    """Give each entry its row's mean. Rows of under 16 entries are joined, up to 64."""
    rows, parts = [], v.split([stop - start for start, stop in ranges], 1)
    for part, shape, (start, stop) in zip(parts, shapes, ranges, strict=True):
        width = max(math.prod(shape[1:]), 1)
        width *= 64 // width if width < 16 else 1
        rows += part.tensor_split([*range(-start % width, stop - start, width)], 1)
    return torch.cat([row.mean(1, keepdim=True).expand_as(row) for row in rows], 1)


def simulate(spec, shapes, w, gradients, adam, ranges=None):
    """`gradients[t][i]` is rank i's at step t. The spec has a fixed outer rate.

    `ranges` are those of the parameters that a shard holds.
    """
    ranges = ranges or [(0, math.prod(shape)) for shape in shapes]
    n, size, last = len(gradients[0]), len(w), round(1 / spec.density)
    two_way = n > 2 if spec.two_way is None else spec.two_way
    edges = {*accumulate((stop - start for start, stop in ranges), initial=0)}
    edges = sorted(edges | {size * rank // n for rank in range(n) if two_way})
    (e, v, highest, plus), times, s = torch.zeros(4, n, size), torch.ones(n, size), 0 * w
    # It decides only how magnitudes are rounded.
    length = 1 / (1 - spec.decay) if spec.method == "adam_residual" else 1
    drain = 0.8 * last**-0.4
    memory = spec.decay * (1 - drain)
    for t, (g, rate) in enumerate(zip(gradients, adam.rates, strict=True), 1):
        g = torch.stack(g) + adam.coupled * adam.weight_decay * w
        v = adam.second * v + (1 - adam.second) * g**2
        highest = highest.maximum(v)
        square = (highest if adam.amsgrad else v) / (1 - adam.second**t)
        if spec.method == "adam_residual":
            # With the correction in fp32, or its last bits could tip a magnitude's rounding.
            square = (highest if adam.amsgrad else v) / (1 - torch.tensor(adam.second) ** t)
            e = spec.decay * e + g
            unit = (square * times + plus).sqrt() + adam.eps
            unit = unit.maximum((1 - spec.decay) * e.abs() / 4)
        else:
            e = spec.decay * e + g / (square.sqrt() + adam.eps)
            unit = times.sqrt()
        sizes = (each for each in (1, 3, 7, 19, 127) if each <= max(last * t / spec.ramp, 1))
        group = last if t >= spec.ramp else max(sizes)
        own = [compress(a, edges, group, (group / last) ** 0.4) for a in e / unit / length]
        e = e - length * unit * torch.stack(own)
        p = sum(own) * (1 / n)
        if two_way:
            s, p = s + p - (reply := compress(s + p, edges, group)), reply
        boost = 1.1 * (1 - memory) / drain / (1 - memory**t)
        w = w * (1 - rate * adam.weight_decay * (not adam.coupled))
        w = w - rate * spec.outer_rate * boost * length * p
        if t in (1, 2, 4, 8):
            mine = row_means(square, shapes, ranges)
            ratio = mine.mean(0) / mine
            if spec.method == "adam_residual":
                times = ratio.clamp(max=1)  # The gradients are alike enough for a trust of 1.
                plus = mine.mean(0) - times * mine
            else:
                times = ratio
    return w
