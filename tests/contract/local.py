"""Local steps as docs/reference/methods.md writes them: dense tensors, and all nodes in one loop.

Tensors are flat, in the order of the buckets. Nothing here uses slimgrad's kernels or state.
"""

import math
from itertools import accumulate, pairwise

import torch

from tests.contract import blockwise


def with_sgd(spec, w, gradient, rates, beta, nodes, compress, sizes=None):
    """`gradient(t, i, x)` is node i's at its weights x. `sizes` are the buckets'.

    The outer rate is fixed. Return each node's weights, and then the shared ones.
    `compress` takes the number of servers.
    """
    sizes, cap = sizes or [len(w)], spec.momentum
    outer_rate, servers = spec.outer_rate, nodes > 2
    w, s, (e, momenta) = w.clone(), torch.zeros(len(w)), torch.zeros(2, nodes, len(w))
    parts, flights = [slice(*span) for span in pairwise(accumulate(sizes, initial=0))], []
    for t, rate in enumerate(rates):
        g = torch.stack([gradient(t, i, w - e[i] / outer_rate) for i in range(nodes)])
        for index, part in enumerate(parts):
            if (t + 1 + index * spec.period // len(parts)) % spec.period == 0:
                own = torch.stack([compress(x, nodes if servers else 1) for x in e[:, part]])
                update = compress(s[part] + own.mean(0), nodes) if servers else own.mean(0)
                flights.append((t + spec.delay * (1 + servers), part, own, update))
        while flights and flights[0][0] == t:
            _, part, own, update = flights.pop(0)
            e[:, part] = spec.decay * (e[:, part] - own)
            w[part] -= update
            s[part] += own.mean(0) - update
        momenta = cap * momenta + ((1 - cap) / (1 - beta) if t else 1) * g
        e += outer_rate * rate * momenta
    return [*(w - e / outer_rate), w]


def _in_a_byte(rows):
    return 2 ** ((3 * rows.log2()).round() / 3)


def with_adam(spec, shapes, w, gradients, adam, sampled, ranges=None):
    """The defaults, in one bucket. `sampled` are the places of the outer rate's sample."""
    ranges = ranges or [(0, math.prod(shape)) for shape in shapes]
    n, size = len(gradients[0]), len(w)
    edges = [*accumulate((stop - start for start, stop in ranges), initial=0)]
    edges = sorted({*edges} | {size * node // n for node in range(n) if n > 2})
    drain = 0.8 * round(1 / spec.density) ** -0.4
    boost = (1 - spec.decay * (1 - drain)) / drain
    x, (m, v, step), s = w.repeat(n, 1), torch.zeros(3, n, size), torch.zeros(size)
    agreement, decays, flight = None, 0.0, None
    for t, (g, rate) in enumerate(zip(map(torch.stack, gradients), adam.rates, strict=True)):
        period, delay = (2, 0) if t < spec.ramp else (spec.period, spec.delay)
        if (t + 1) % period == 0:
            lead, group = 0.5 * (agreement or 1) ** 0.5 / boost, blockwise.group_at(spec, t + 1)
            own = torch.stack([blockwise.compress((w - each) / lead, edges, group) for each in x])
            mean = own.mean(0)
            update = blockwise.compress(s / 2 + mean, edges, group) if n > 2 else mean
            due = any(t + 1 - period < at <= t + 1 for at in (2, 4, 8, 16, max(20, 3 * period)))
            rows = _in_a_byte(blockwise.row_means(v, shapes, ranges)) if due else None
            flight = t + delay * (1 + (n > 2)), step[:, sampled], math.exp(-decays), 0.95**period
            decays = 0.0
        if flight and flight[0] == t:
            _, z, keep, memory = flight
            x = keep * (w + spec.decay * (x - w + lead * own)) - update
            w, s = keep * w - update, s + mean - update
            z = (z * 127 / z.abs().amax(1, keepdim=True)).round()
            new = (z / z.norm(dim=1, keepdim=True)).mean(0).square().sum().item()
            agreement = min(max(new + memory * ((agreement or new) - new), 1 / n), 1)
            if rows is not None:
                v = v * (rows.mean(0) / rows).clamp(max=1) + (rows.mean(0) - rows).clamp(min=0)
        m, v = m.lerp(g, 1 - spec.momentum), v.lerp(g * g, 1 - adam.second)
        unit = (v / (1 - adam.second ** (t + 1))).sqrt() + adam.eps
        step = -0.5 * rate * m / (1 - spec.momentum ** (t + 1)) / unit
        x, decays = x + step, decays + rate * adam.weight_decay
    return [*x, w]
