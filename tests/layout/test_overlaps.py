"""Entries that several ranks of a node hold."""

import random

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad.layout.shards import ParameterShard
from slimgrad.work.copies import Copies, find_overlaps

RANKS, SIZE = 4, 12


@pytest.mark.parametrize("seed", range(12))
def test_each_entry_has_one_rank_whose_result_all_holders_get(seed):
    draw = random.Random(seed)
    ragged = [sorted(draw.choices(range(SIZE + 1), k=2)) for _ in range(RANKS)]
    halves = [(6 * (rank // 2), 6 * (rank // 2) + 6) for rank in range(RANKS)]

    def run(transport):
        (start, stop), rank = ragged[transport.rank], transport.rank
        tensors = {"ragged": torch.zeros(stop - start), "rows": torch.zeros(2, 3).bfloat16().T}
        shards = [
            ParameterShard(name, tensors[name], 0, lambda t: t.data, [SIZE], first)
            for name, first in (("ragged", start), ("rows", halves[rank][0]))
        ]
        overlaps = find_overlaps(transport, shards)
        own = [overlaps.narrow(shard) for shard in shards]
        for part in own:
            part.weights.copy_(torch.arange(*part.range).view(part.weights.shape) + 1)
        Copies(transport, shards, 100, overlaps).join(tensors)
        for shard in shards:
            assert shard.weights.flatten().tolist() == [at + 1 for at in range(*shard.range)]
        return [list(range(*part.range)) for part in own]

    found = run_ranks(RANKS, run)
    for index, held in enumerate((ragged, halves)):
        worked = sorted(at for own in found for at in own[index])
        assert worked == sorted({at for each in held for at in range(*each)})
