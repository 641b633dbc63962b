"""The methods by block as docs/reference/methods.md writes them. `drift` is under Adam.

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


def arrange(spec, n, ranges):
    """Return whether there are servers, and where blocks start afresh."""
    two_way = n > 2 if spec.two_way is None else spec.two_way
    edges = [*accumulate((stop - start for start, stop in ranges), initial=0)]
    return two_way, sorted({*edges} | {edges[-1] * rank // n for rank in range(n) if two_way})


def group_at(spec, t):
    last = round(1 / spec.density)
    if t >= spec.ramp:
        return last
    return max(each for each in (1, 3, 7, 19, 127) if each <= max(last * t / spec.ramp, 1))


def simulate(spec, shapes, w, gradients, adam, ranges=None):
    """`gradients[t][i]` is rank i's at step t. The spec has a fixed outer rate.

    `ranges` are those of the parameters that a shard holds.
    """
    ranges = ranges or [(0, math.prod(shape)) for shape in shapes]
    n, size, last = len(gradients[0]), len(w), round(1 / spec.density)
    two_way, edges = arrange(spec, n, ranges)
    (e, v, highest, plus, rows), times, s = torch.zeros(5, n, size), torch.ones(n, size), 0 * w
    # It decides only how magnitudes are rounded.
    length = 1 / (1 - spec.decay) if spec.method == "adam_residual" else 1
    drain = 0.8 * last**-0.4
    memory = spec.decay * (1 - drain)
    for t, (g, rate) in enumerate(zip(gradients, adam.rates, strict=True), 1):
        shares = torch.stack(g) ** 2 / torch.stack(g).square().sum()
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
            rows = rows.lerp(row_means(shares, shapes, ranges), 1 - adam.second)
            unit = (times + plus / rows).clamp(min=1 / n).sqrt()
        group = group_at(spec, t)
        own = [compress(a, edges, group, (group / last) ** 0.4) for a in e / unit / length]
        e = e - length * unit * torch.stack(own)
        p = sum(own) * (1 / n)
        if two_way:
            s, p = s + p - (reply := compress(s + p, edges, group)), reply
        boost = 1.1 * (1 - memory) / drain / (1 - memory**t)
        w = w * (1 - rate * adam.weight_decay * (not adam.coupled))
        w = w - rate * spec.outer_rate * boost * length * p
        if t in (1, 2, 4, 8):
            mine = row_means(square, shapes, ranges) if spec.method == "adam_residual" else rows
            times = (mine.mean(0) / mine).clamp(max=1)  # Gradients so alike have a trust of 1.
            plus = mine.mean(0) - times * mine
    return w


def simulate_sgd(spec, shapes, w, gradients, rates, beta=0.9, weight_decay=0.0, ranges=None):
    ranges = ranges or [(0, math.prod(shape)) for shape in shapes]
    n, last = len(gradients[0]), round(1 / spec.density)
    (two_way, edges), m, s = arrange(spec, n, ranges), torch.zeros(n, len(w)), 0 * w
    drain = min(1 - beta, 0.8 * last**-0.4)
    for t, (g, rate) in enumerate(zip(gradients, rates, strict=True), 1):
        m, group = m + torch.stack(g), group_at(spec, t)
        own = torch.stack([compress(a, edges, group, drain / 0.8 * group**0.4) for a in m])
        m, p = m - own, sum(own) * (1 / n)
        if two_way:
            lengths = torch.tensor(edges).diff()
            k = (lengths / 64).ceil().clamp(max=group).repeat_interleave(lengths) ** 0.25
            reply = compress(min(5 * drain, 0.75) * s + k * p, edges, group)
            s, p = s + p - reply, reply
        w = w * (1 - rate / (1 - beta) * weight_decay) - rate / (1 - beta) * p
    return w
