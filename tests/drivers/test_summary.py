"""The norm that all ranks show, on a model of a realistic size."""

import pytest
import torch

from benchmarks.in_process import run_ranks
from tests.engines import start
from tests.models import Stream, adam, flat, seeded

SHAPES = [(512, 1024), (1024,), (300, 7)]


def low_rank(shape, *key):
    rows = torch.randn(shape[0], 1, generator=seeded(*key)) ** 3
    return (rows * torch.randn(torch.Size(shape[1:]).numel(), generator=seeded(1, *key))).view(
        shape
    )


GRADIENTS = {
    "alike": lambda shape, rank, step: low_rank(shape, step) + 0.1 * low_rank(shape, step, rank),
    "unrelated": lambda shape, rank, step: low_rank(shape, step, rank),
    "unequal": lambda shape, rank, step: low_rank(shape, step, rank) * 10.0**-rank,
    "opposed": lambda shape, rank, step: (
        low_rank(shape, step) * (-1) ** rank + 0.2 * low_rank(shape, step, rank)
    ),
}


@pytest.mark.parametrize(("ranks", "nodes"), [(2, ""), (3, ""), (4, ":node_size=2")])
@pytest.mark.parametrize("name", GRADIENTS)
def test_it_is_within_a_tenth_of_the_mean_gradients(name, ranks, nodes):
    def gradients(rank, step):
        return [GRADIENTS[name](shape, rank, step) for shape in SHAPES]

    def rank(transport):
        model, wrapped = start(f"auto{nodes}", transport, adam, Stream(SHAPES))
        for step in range(5):
            model.zero_grad()
            model.backward(gradients(transport.rank, step))
            wrapped.synchronize()
            yield flat(p.grad for p in model.parameters()).double().norm()
            wrapped.optimizer.step()

    shown = torch.tensor(run_ranks(ranks, lambda transport: [*rank(transport)]))
    means = [sum(flat(gradients(r, step)) for r in range(ranks)) / ranks for step in range(5)]
    torch.testing.assert_close(shown, shown[:1].expand_as(shown), rtol=1e-5, atol=0)
    torch.testing.assert_close(shown[0], torch.stack(means).double().norm(dim=1), rtol=0.1, atol=0)


@pytest.mark.parametrize("weights", [(0, 1), (0, 0), (1e-15, 1), (1e-25, 1e-25), (1e15, 1e15)])
def test_extreme_gradients_come_back_whole(weights):
    def rank(transport):
        model, wrapped = start("auto", transport, adam)
        given = [g * weights[transport.rank] for g in model.gradients(transport.rank, 0)]
        model.backward(given)
        wrapped.step()
        found = flat(p.grad for p in model.parameters())
        torch.testing.assert_close(found, flat(given), rtol=1e-6, atol=0)
        return wrapped.stats()["steps"]

    assert run_ranks(2, rank) == [1, 1]
