"""Llama's architecture over bytes: RMSNorm, rotary positions, SwiGLU, and a head of its own."""

import torch
from torch import nn
from torch.nn import functional as F


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width, bias=False))
        self.down = nn.Linear(2 * width, width, bias=False)

    def attend(self, x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = (torch.view_as_complex(t.unflatten(3, (-1, 2))) * rotation for t in (q, k))
        q, k = (torch.view_as_real(t).flatten(3) for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
        x = self.attend(x, rotation)
        gate, up = self.gate_up(x).chunk(2, dim=2)
        return x + self.down(F.silu(gate) * up)


class ByteLlama(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, context: int, words: int = 256) -> None:
        super().__init__()
        self.tokens = nn.Embedding(words, width)
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, words, bias=False))
        size = width // heads
        angles = torch.arange(context)[:, None] * 10_000 ** (-torch.arange(0, size, 2) / size)
        self.rotation = torch.polar(torch.ones_like(angles), angles)
        for weights in self.parameters():
            if weights.dim() > 1:
                nn.init.normal_(weights, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each byte from those before it."""
        x = self.tokens(text[:, :-1])
        for layer in self.layers:
            x = layer(x, self.rotation)
        return F.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())
