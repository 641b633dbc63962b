"""Whatever is made of the calls that DropIT knows, the gradient is close to stock's."""

import random
import statistics

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import slimgrad
from tests.dropit.equations import backward, count_saved, distance
from tests.launch import FULL
from tests.models import assert_same, flat

SHAPE = 4, 48, 64


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))


def heads(x):
    return x.unflatten(-1, (2, 32)).transpose(1, 2)


def attention(g, x, p):
    found = F.scaled_dot_product_attention(*(heads(g.linear(x)) for _ in "qkv"), dropout_p=p)
    return found.transpose(1, 2).flatten(2)


def written_attention(g, x):
    scores = (g.linear(x) @ g.linear(x).mT / 8).masked_fill(g.mask[..., :48], -1e9)
    return scores.softmax(-1) @ g.linear(x)


def near(g, x):
    return x + 0.01 * g.linear(x)


def entropy(z):
    return z.softmax(-1) * z.log_softmax(-1)


# Each takes the graph and an earlier tensor. They come in and go out at about unit size.
STEPS = {
    "linear": lambda g, x: g.linear(x),
    "matmul": lambda g, x: x @ g.weight(64, 64),
    "convolution": lambda g, x: F.conv1d(x, g.weight(48, 48, 1)),
    "gelu": lambda g, x: F.gelu(x),
    "written gelu": lambda g, x: gelu(x),
    "quick gelu": lambda g, x: x * (1.702 * x).sigmoid(),
    "silu in place": lambda g, x: F.silu(g.linear(x), inplace=True),
    "hardswish": lambda g, x: F.hardswish(x),
    "relu6": lambda g, x: F.relu6(x),
    "squared relu": lambda g, x: x.relu().square(),
    "saturated tanh": lambda g, x: (5 * x).tanh(),
    "dropout": lambda g, x: F.dropout(x, 0.2),
    "SwiGLU": lambda g, x: F.silu(g.linear(x)) * g.linear(x),
    "GLU": lambda g, x: g.linear(x).sigmoid() * g.linear(x),
    "scale": lambda g, x: x * (1 + g.weight(64)),
    "cast": lambda g, x: x.double().float(),
    "shortcut": lambda g, x: x + g.earlier(),
    "layer norm": lambda g, x: F.layer_norm(x, (64,)),
    "RMS norm": lambda g, x: F.rms_norm(x, (64,), 1 + g.weight(64)),
    "written RMS norm": lambda g, x: (1 + g.weight(64)) * rms_norm(x),
    "attention": lambda g, x: attention(g, x, 0),
    "attention with dropout": lambda g, x: attention(g, x, 0.1),
    "written attention": written_attention,
    # Offsets.
    "layer norm of 100": lambda g, x: F.layer_norm(x + 100, (64,), 1 + g.weight(64)),
    "layer norm of each row's offset": lambda g, x: F.layer_norm(x + 100 * g.rows, (64,)),
    "batch norm of 100": lambda g, x: g.batch_norm(x + 100),
    "group norm of 1000": lambda g, x: F.group_norm(x + 1000, 4, 1 + g.weight(48)),
    "instance norm of 1000": lambda g, x: F.instance_norm(x + 1000),
    "a layer on 100, centered": lambda g, x: (y := g.linear(x + 100)) - y.mean((0, 1)),
    "variance by moments": lambda g, x: (y := x + 10) * (y * y).mean(-1, True).sub(90).rsqrt() - 3,
    # Masks.
    "masked gelu": lambda g, x: F.gelu(x.masked_fill(g.mask, -1e8)),
    "masked by a sum": lambda g, x: F.silu(g.linear(x) + g.mask * -1e8),
    "masked tanh": lambda g, x: x.masked_fill(g.mask, -1e8).tanh(),
    "masked product": lambda g, x: x.masked_fill(g.mask, -1e8) * (g.linear(x) * ~g.mask),
    "masked entropy": lambda g, x: 10 * entropy(x.masked_fill(g.mask, -1e8)),
    "padding": lambda g, x: x * ~g.mask[..., :1],
    # Differences.
    "difference": lambda g, x: 100 * (near(g, x) - x),
    "sum of opposites": lambda g, x: 100 * (near(g, x) + x * -1),
    "gate between equals": lambda g, x: 100 * ((t := g.linear(x).tanh()) * near(g, x) + t * -1 * x),
    "gate": lambda g, x: (t := g.linear(x).sigmoid()) * near(g, x) + (1 - t) * x,
    "squared difference": lambda g, x: 1e4 * (near(g, x) - x) ** 2,
    "logarithm of a gate": lambda g, x: (8 * x).sigmoid().log() / 4,
}


class Graph(nn.Module):
    """Each run makes the same calls, with the weights that the first one made."""

    def __init__(self, seed, steps=None):
        super().__init__()
        self.seed, self.weights = seed, nn.ParameterList()
        self.steps = steps or random.Random(seed).choices(list(STEPS), k=4)
        torch.manual_seed(seed)
        self.mask, self.rows = torch.rand(SHAPE) < 0.3, torch.randn(*SHAPE[:2], 1)
        self(torch.randn(SHAPE))

    def weight(self, *shape):
        if self.used == len(self.weights):
            self.weights.append(torch.randn(shape) / 8)
        self.used += 1
        return self.weights[self.used - 1]

    def linear(self, x):
        return F.linear(x, self.weight(64, 64))

    def batch_norm(self, x):
        return F.batch_norm(x, None, None, 1 + self.weight(48), training=True)

    def earlier(self):
        return self.picks.choice(self.tensors)

    def forward(self, x):
        self.used, self.picks, self.tensors = 0, random.Random(self.seed), []
        x = self.linear(x)
        for step in self.steps:
            self.tensors.append(x)
            x = STEPS[step](self, x)
            if not 0.3 < (size := x.detach().std().item() or 1) < 2:
                x = x * (1 / size)
        self.tensors = []
        return self.linear(x)


@pytest.mark.parametrize("level", ["quantize", "rebuild"])
def test_the_error_is_bounded(level):
    """The weights count as one, since a norm's scale before another norm has no gradient at all."""
    errors, ratios = {}, []
    for seed in range(2000 if FULL else 200):
        model, x = Graph(seed), torch.randn(SHAPE)
        stock, before = backward(model, x), sum(count_saved(model, x).values())
        if not 0 < stock["input"].norm() < torch.inf:  # Such as a ReLU of logarithms.
            continue
        slimgrad.apply_dropit(model, 0, level)
        ours = backward(model, x)
        ratios.append(before / sum(count_saved(model, x).values()))
        assert_same(ours.pop("output"), stock.pop("output"))
        pairs = (ours.pop("input"), stock.pop("input")), (flat(ours.values()), flat(stock.values()))
        errors[(seed, *model.steps)] = max(distance(*pair).item() for pair in pairs)
    assert len(errors) > 0.95 * seed
    # The worst are saturated throughout, so that only the tiniest slopes are left to count.
    assert not {graph: error for graph, error in errors.items() if not error < 0.7}
    assert statistics.quantiles(errors.values(), n=20)[-1] < 0.17
    assert 0 < statistics.median(errors.values()) < 0.11
    assert statistics.median(ratios) > 2


@pytest.mark.parametrize("name", [name for name in STEPS if "norm of" in name])
def test_a_norms_error_does_not_depend_on_its_offset(name):
    model = Graph(0, [name])
    stock = backward(model, x := torch.randn(SHAPE))
    slimgrad.apply_dropit(model, "auto")
    assert 0 < distance(backward(model, x)["input"], stock["input"]) < 0.03
