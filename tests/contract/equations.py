"""Every method as its paper writes it: dense tensors, all ranks in one loop, one bucket.

`simulate` returns each rank's weights after training with momentum SGD, and then the weights that
are evaluated. Nothing here uses slimgrad's kernels, codecs or state.
"""

import math
from itertools import accumulate, pairwise

import torch

from tests.contract import local


def signs(x):
    if x.all():
        return x.sign() * x.abs().mean().bfloat16()
    sent = x < 0 if x.sum() < 0 else x > 0
    mean = (x[sent].abs().sum() / max(sent.sum(), 1)).bfloat16().view(torch.int16) & ~1
    return x.sign() * sent * mean.view(torch.bfloat16)


def rounded(values, kind):
    if kind == "sign":
        return torch.cat([signs(x) for x in values.split(64)])
    if kind == "int8":
        scales = [group.abs().max() / 127 for group in values.split(64)]
        groups = zip(values.split(64), scales, strict=True)
        return torch.cat([(group / scale).round() * scale for group, scale in groups])
    return values.to({"fp32": torch.float32, "bf16": torch.bfloat16}[kind]).float()


def largest(x, density):
    mask = torch.zeros_like(x, dtype=torch.bool)
    mask[x.abs().argsort(descending=True, stable=True)[: max(1, round(density * len(x)))]] = True
    return mask


def keep(x, mask, kind):
    return torch.zeros_like(x).masked_scatter(mask, rounded(x[mask], kind))


def compress(x, spec, cuts):
    """C: encode, then decode. Sign blocks start afresh at each cut."""
    if getattr(spec, "codec", "topk") == "topk":
        return keep(x, largest(x, spec.density), spec.values)
    blocks = [block for a, b in pairwise(cuts) for block in x[a:b].split(spec.block) if b > a]
    scales = rounded(torch.stack([block.abs().mean() for block in blocks]), spec.values)
    return torch.cat([torch.where(x < 0, -s, s) for x, s in zip(blocks, scales, strict=True)])


def by_shard(x, spec, cuts, ranks):
    bounds = [len(x) * rank // ranks for rank in range(ranks + 1)]
    return torch.cat(
        [
            compress(x[a:b], spec, [min(max(cut, a), b) - a for cut in cuts])
            for a, b in pairwise(bounds)
        ]
    )


def mean(tensors):
    return sum(tensors) / len(tensors)


def none(spec, n, cuts):
    return lambda g, t: [mean(g)] * n


def fp16(spec, n, cuts):
    return lambda g, t: [mean([x.half().float() for x in g]).half().float()] * n


def topk(spec, n, cuts):
    e, server = torch.zeros(n, cuts[-1]), torch.zeros(cuts[-1])

    def c(x):
        return by_shard(x, spec, cuts, n) if spec.two_way else compress(x, spec, cuts)

    def step(g, t):
        a = torch.stack(g) + e
        p = torch.stack([c(x) for x in a])
        e[:] = a - p
        if not spec.two_way:
            return [mean(p)] * n
        v = mean(p) + server
        server[:] = v - c(v)
        return [c(v)] * n

    return step


def two_bit(spec, n, cuts):
    e, (server, square) = torch.zeros(n, cuts[-1]), torch.zeros(2, cuts[-1])

    def two_levels(x):
        size, limit = x.abs().double(), x.double().square().mean().sqrt()
        for _ in range(3):
            large = size > limit * (1 + 1e-9)
            low = size[~large].mean()
            limit = (low + (high := size[large].mean() if large.any() else low)) / 2
        return high.where(large, low).float().copysign(x)

    def q(x):
        unit = square.sqrt().clamp(min=1e-15)
        edges = sorted({*cuts, *(cuts[-1] * rank // n for rank in range(n))})
        blocks = (each for a, b in pairwise(edges) for each in (x / unit)[a:b].split(spec.block))
        return unit * torch.cat([two_levels(each) for each in blocks if len(each)])

    def step(g, t):
        a = torch.stack(g) + spec.decay * e
        p = torch.stack([q(x) for x in a])
        x = mean(p) + spec.decay * server
        e[:], server[:] = a - p, x - (gradient := q(x))
        parts = (gradient**2).tensor_split(cuts[1:-1])
        square.lerp_(torch.cat([part + 0.01 * part.mean() for part in parts]), 0.05)
        return [gradient] * n

    return step


def threshold(spec, n, cuts):
    e, levels, debts = torch.zeros(n, cuts[-1]), [spec.threshold] * n, [0.0] * n

    def step(g, t):
        p = []
        for i in range(n):
            a = g[i] + e[i]
            mask = a.abs() >= levels[i] if levels[i] else largest(a, spec.density)
            p.append(keep(a, mask, spec.values))
            e[i] = a - p[i]
            if spec.density and not levels[i]:
                levels[i] = a[mask].abs().min().item()
            elif spec.density:
                k = round(spec.density * len(a))
                excess = mask.sum().item() / k - 1
                debts[i] += excess
                if excess > 7:
                    levels[i] = a.abs().topk(k).values[-1].item()
                else:
                    levels[i] *= math.exp(0.02 * (excess + debts[i] / 200))
        return [mean(p)] * n

    return step


def liec(spec, n, cuts):
    e = torch.zeros(cuts[-1])

    def step(g, t):
        if (t + 1) % spec.period == 0:
            gradient = mean(g) + e
            e[:] = 0
            return [gradient] * n
        own = [by_shard(x, spec, cuts, n) for x in g]
        v = mean(own) + e
        p = by_shard(v, spec, cuts, n)
        e[:] = v - p
        return [p + (g[i] - own[i]) for i in range(n)]

    return step


def signsgd(spec, n, cuts):
    m = torch.zeros(n, cuts[-1])
    server = torch.cat(
        [torch.full((cuts[-1] * (r + 1) // n - cuts[-1] * r // n,), r) for r in range(n)]
    )

    def step(g, t):
        m[:] = spec.beta * m + torch.stack(g)
        votes = m.sign()
        total, own = votes.sum(0), votes.gather(0, server[None])[0]
        return [torch.where(total == 0, own, total.sign())] * n

    return step


def co3(spec, n, cuts):
    e = torch.zeros(n, cuts[-1])

    def small_float(x):
        if spec.values == "fp8":
            return x.to(torch.float8_e5m2).float()
        levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return x.sign() * levels[(x.abs()[:, None] - levels).abs().argmin(1)]

    def c(x):
        blocks = [block for a, b in pairwise(cuts) for block in x[a:b].split(1024) if b > a]
        scales = [block.abs().mean().bfloat16().float() for block in blocks]
        return torch.cat([small_float(x / s) * s for x, s in zip(blocks, scales, strict=True)])

    def step(g, t):
        total = torch.stack(g) + spec.decay * e
        q = torch.stack([c(x) for x in total])
        e[:] = total - q
        return [mean(q)] * n

    return step


def moved(spec, w, e, s, u, t):
    """One step of drift or CSER, in place. `u` holds the steps that the ranks' optimizers took."""

    def send(x, density):
        if getattr(spec, "two_way", False):
            p = torch.stack([by_shard(own, spec, [], len(x)) for own in x])
            v = mean(p) + s
            update = by_shard(v, spec, [], len(x))
            s[:] = v - update
        else:
            p = torch.stack([keep(own, largest(own, density), spec.values) for own in x])
            update = mean(p)
        w.sub_(update)
        e.sub_(p)

    e += u
    send(e if spec.method == "drift" else u, spec.density)
    e *= getattr(spec, "decay", 1)
    if spec.method == "cser" and (t + 1) % spec.period == 0:
        send(e, spec.reset_density)


def momentum_delta(spec, n, cuts, w, gradients, rates, beta):
    """It replaces the optimizer. Its rate is torch's divided by 1 - beta."""
    v, e, predicted, estimate, tau = torch.zeros(5, n, cuts[-1])
    for t, g in enumerate(gradients):
        decoded = []
        for i in range(n):
            v[i] = beta * v[i] + (1 - beta) * g[i]
            r = v[i] + rates[max(t - 1, 0)] / rates[t] * e[i] if spec.error_feedback else v[i]
            u = r - predicted[i]
            sent = compress(u, spec, cuts)
            e[i] = u - sent
            decoded.append(sent + predicted[i])
            if spec.predictor == "linear":
                predicted[i] = beta * decoded[i]
            elif spec.predictor == "estk":
                mask = largest(u, spec.density)
                powers = sum(beta**j * (j <= tau[i] + 1) for j in range(1, t + 2))
                estimate[i] = torch.where(
                    mask, (powers * estimate[i] + sent) / (tau[i] + 1), estimate[i]
                )
                tau[i] = torch.where(mask, 0, tau[i] + 1)
                predicted[i] = beta ** (tau[i] + 1) * estimate[i]
        w = w - rates[t] / (1 - beta) * mean(decoded)
    return [w] * (n + 1)


def local_steps(spec, *arguments, sizes=None):
    def by_server(x, servers):
        return by_shard(x, spec, [], servers)

    return local.with_sgd(spec, *arguments, by_server, sizes)


def simulate(spec, sizes, w, gradients, rates, beta, dtype=torch.float32):
    """`gradients[t][i]` is rank i's flat gradient at step t, and `sizes` are the parameters'."""
    n, cuts = len(gradients[0]), list(accumulate(sizes, initial=0))
    if spec.method == "momentum_delta":
        return momentum_delta(spec, n, cuts, w, gradients, rates, beta)
    if spec.method == "local_steps":
        return local_steps(spec, w, lambda t, i, _: gradients[t][i], rates, beta, n)
    is_local = spec.method in ("drift", "cser")
    reduce = (lambda g, t: g) if is_local else globals()[spec.method](spec, n, cuts)
    weights, momenta, e = w.repeat(n, 1), *torch.zeros(2, n, len(w))
    s = torch.zeros(len(w))
    for t, (g, rate) in enumerate(zip(gradients, rates, strict=True), -spec.warmup_steps):
        reduced = [mean(g)] * n if t < 0 else reduce(g, t)
        cap = spec.momentum if t >= 0 and isinstance(spec.momentum, float) else beta
        first = t == -spec.warmup_steps and cap  # SGD's buffer starts from g itself.
        gain = 1 if first else (1 - cap) / (1 - beta)
        momenta = cap * momenta + gain * torch.stack(reduced).to(dtype).float()
        u = rate * momenta
        if is_local and t >= 0:
            w = weights[0].clone() if t == 0 else w
            moved(spec, w, e, s, u, t)
            weights = w - getattr(spec, "lead", 1) * e
        else:
            weights = weights - u
        if spec.method == "liec" and t >= 0 and (t + 1) % spec.period == 0:
            weights = mean(weights).repeat(n, 1)
    return [*weights, w if is_local else mean(weights)]
