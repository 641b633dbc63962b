"""A model whose weights are sharded must store what the whole model does, and learn the same."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import slimgrad
from slimgrad.dropit.peak import Meter
from tests.models import flat, seeded

WORDS, TOKENS = 4000, 256
LOGITS = []  # Of the last forward pass.


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(WORDS, 32), nn.Linear(32, WORDS)
        layers = (nn.LayerNorm(32), nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32))
        self.blocks = nn.ModuleList([nn.Sequential(*layers), nn.LayerNorm(32)])

    def forward(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            x = x + block(x)
        LOGITS[:] = [self.head(x)]
        return F.cross_entropy(LOGITS[0], tokens)


def check(forward, backward_and_step, weights):
    """The arguments belong to a sharded Decoder at `auto`, with SGD at a rate of 1."""
    whole, tokens = Decoder(), torch.randint(WORDS, (TOKENS,), generator=seeded(dist.get_rank()))
    slimgrad.apply_dropit(whole, "auto")
    for _ in range(2):
        before = weights()
        nn.utils.vector_to_parameters(before.clone(), list(whole.parameters())[::-1])
        with Meter() as wanted:
            whole(tokens).backward()
        logits = LOGITS.pop()
        with Meter() as found:
            backward_and_step(forward(tokens))
        torch.testing.assert_close(LOGITS.pop(), logits)  # After the weights have moved.
        dist.all_reduce(gradient := flat(p.grad for p in whole.parameters()))
        step = -gradient / dist.get_world_size()
        assert (weights() - before - step).norm() < 1e-3 * step.norm()
        whole.zero_grad()
    # Sharding adds buffers like the weights. Stock holds three tensors like the logits.
    assert found.peak < wanted.peak + 3 * before.nbytes < 1.5 * 4 * WORDS * TOKENS
