"""Small models whose gradients a test can foresee."""

from unittest import mock

import torch
from torch import nn

from slimgrad.drivers.common_norm import CommonNorm


def seeded(*key):
    return torch.Generator().manual_seed(hash(key) % 2**31)


def flat(tensors):
    """Join tensors in the order of a bucket: the last parameter first."""
    return torch.cat([tensor.detach().reshape(-1).float() for tensor in reversed(list(tensors))])


FRONTS = {}  # A model's wrapper or engine, which must see each forward pass.


def routed(method):
    def call(model, *args, **kwargs):
        return FRONTS.get(model, lambda compute: compute())(lambda: method(model, *args, **kwargs))

    return call


class Stream(nn.Module):
    """Its gradient depends on the rank and the step alone. No size suits 2 or 3 ranks."""

    SHAPES = ((19, 23), (1,), (), (0, 3), (131,), (7, 5, 3, 3))

    def __init__(self, shapes=SHAPES):
        super().__init__()
        for i, shape in enumerate(shapes):
            self.register_parameter(f"p{i}", nn.Parameter(torch.randn(shape, generator=seeded(i))))

    def gradients(self, rank, step):
        # Part of it persists from step to step, as in training.
        return [
            torch.randn(p.shape, generator=seeded(i, rank, step))
            + torch.randn(p.shape, generator=seeded(i, -5))
            for i, p in enumerate(self.parameters())
        ]

    @routed
    def loss(self, gradients):
        pairs = zip(self.parameters(), gradients, strict=True)
        return sum((p * gradient).sum() for p, gradient in pairs)

    def backward(self, gradients):
        self.loss(gradients).backward()


class Network(nn.Module):
    """A real model, in which ranks see different data."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.conv = nn.Conv2d(3, 5, 3)
            self.norm = nn.LayerNorm(20)
            self.branch = nn.Linear(20, 20)
            self.head = nn.Linear(20, 3)

    @routed
    def loss(self, rank, step, branch=True, weight=1):
        x = torch.randn(4, 3, 4, 4, generator=seeded(rank, step)).to(self.conv.weight.dtype)
        hidden = self.norm(self.conv(x).flatten(1).to(self.norm.weight.dtype))
        if branch:
            hidden = hidden + self.branch(hidden).tanh()
        return weight * (self.head(hidden) - x[:, :, 0, 0]).square().mean()


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.05, "momentum": 0.9, **options})


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, **options})


def optimizer_for(spec, model, **options):
    """SGD suits every method but one."""
    return (adam if str(spec).startswith("adam") else sgd)(model, **options)


def train(wrapped, model, rank, steps):
    for step in steps:
        wrapped.optimizer.zero_grad()
        if isinstance(model, Stream):
            model.backward(model.gradients(rank, step))
        else:
            model.loss(rank, step).backward()
        wrapped.step()


def assert_same(a, b):
    """Assert that nested states are equal bit for bit."""
    if isinstance(a, dict):
        assert a.keys() == b.keys(), a.keys() ^ b.keys()
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    else:
        assert a == b, (a, b)


def assert_replicas_identical(engine, model):
    first, *others = engine.gather(flat(model.parameters()))
    for other in others:
        assert torch.equal(first, other)


def unscaled():
    """Leave each rank its own norm. The common one costs a rounding, which these checks see."""
    return mock.patch.object(CommonNorm, "scale")
