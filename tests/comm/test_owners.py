import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad.comm import owners
from slimgrad.comm.owners import ToOwners


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    ("order", "early", "collectives"),
    [([2, 1, 0, 2, 1, 0], 2, 2), ([2, 2, 2, 1, 1, 0, 0], 1, 2), ([1, 1], 0, 1)],
)
def test_each_owner_gets_its_messages_in_few_collectives(order, early, collectives, ragged):
    def message(rank, bucket):
        return torch.full((bucket + rank * ragged,), 10 * rank + bucket, dtype=torch.uint8)

    def rank(transport):
        calls, stock = [], transport.all_to_all
        transport.all_to_all = lambda *args: calls.append(args) or stock(*args)
        post, waits = ToOwners(transport), []
        for bucket, owner in enumerate(order):
            sizes = [len(message(r, bucket)) for r in range(3)] if ragged else None
            waits.append(post.send(message(transport.rank, bucket), owner, sizes))
        assert len(calls) == early
        for bucket, (owner, wait) in enumerate(zip(order, waits, strict=True)):
            wanted = torch.cat([message(r, bucket) for r in range(3)])
            assert torch.equal(wait(), wanted if owner == transport.rank else wanted[:0])
        assert len(calls) == collectives

    run_ranks(3, rank)


def test_a_large_message_is_not_held(monkeypatch):
    monkeypatch.setattr(owners, "_MOST_HELD", 8)

    def rank(transport):
        calls = []
        transport.all_to_all = lambda *args: calls.append(args) or list
        post = ToOwners(transport)
        for started in 0, 1, 1, 2:
            post.send(torch.ones(4, dtype=torch.uint8), 0)
            assert len(calls) == started

    run_ranks(2, rank)
