"""What the sweeps of the three engines share."""

from dataclasses import dataclass

import torch
from torch import nn

from tests import launch
from tests.models import flat, seeded

GRADIENTS = "topk:density=1,values=fp32,bucket_size=200"
UPDATES = "drift:lead=0,density=1,values=fp32,decay=1,momentum=keep,bucket_size=200"
LOSSY = "topk:density=0.1,bucket_size=200"
STEPS = 3


@dataclass(frozen=True)
class Untried:
    """An option that has no row of its own, and why."""

    why: str


class Block(nn.Sequential):
    """ZeRO takes no plain container for a leaf by its granularity."""


class Model(nn.Module):
    """It has a nested block, a parameter of its own, and sizes that nothing divides."""

    def __init__(self, sparse=False):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.shift = nn.Parameter(torch.randn(13))
            self.embedding = nn.Embedding(11, 13, sparse=sparse)
            self.block = Block(nn.Linear(13, 5), nn.Tanh(), nn.Linear(5, 13))
            self.frozen = nn.Linear(13, 13).requires_grad_(False)
            self.branch = nn.Linear(13, 13)
            self.head = nn.Linear(13, 3)

    def forward(self, rank, step, branch=True):
        tokens = torch.randint(11, (9,), generator=seeded(rank, step))
        hidden = self.frozen(self.block(self.embedding(tokens) + self.shift))
        if branch:
            hidden = hidden + self.branch(hidden).tanh()
        target = torch.randn(9, 3, generator=seeded(step, rank, 1)).to(hidden.dtype)
        return (self.head(hidden) - target).square().mean()


def grouped(model, momentum=0.9):
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices, vectors = (
        [p for p in trained if len(getattr(p, "ds_shape", p.shape)) == dims] for dims in (2, 1)
    )
    return torch.optim.SGD([{"params": matrices}, {"params": vectors, "lr": 0.1}], 0.05, momentum)


def over(node_size, spec):
    return spec and f"{spec},node_size={node_size}"


def assert_moved_alike(found, expected, note, rounding=1e-4):
    start = flat(Model().parameters())
    error, moved = (found - expected).norm(), (expected - start).norm()
    assert error < rounding * moved, f"{note}: off by {error / moved:.2g} of the way"


def assert_counted(stats, steps=STEPS):
    assert stats["steps"] == steps
    assert stats["bytes_sent"] > 0


def assert_all_compressed(lossy, stock, but=()):
    """A tensor that goes around slimgrad has stock's first step under a lossy spec too."""
    for name, found in lossy.items():
        if found.requires_grad and found.dim() == 2 and not name.startswith(tuple(but)):
            assert not torch.allclose(found, stock[name], rtol=0, atol=1e-6), name


def assert_listed(options, listed):
    unknown = sorted(set(options) - set(listed))
    assert not unknown, f"the engine has gained {unknown}: give each a row, or refuse it by name"


def plan(cases, engine, usual, over_nodes):
    """Plan launches of 2 and 3 ranks, and one of two nodes for the cases whose path differs."""
    one_node = launch.plan(cases, {(engine, ranks): usual.get(ranks) for ranks in (2, 3)})
    return one_node + launch.plan(launch.matching(over_nodes, cases), {(engine, 4): launch.ALL})
