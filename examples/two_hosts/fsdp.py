"""FSDP2 on several hosts: a byte-level transformer on Python's own source. See README.md."""

import argparse
import logging
import os
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import slimgrad

CONTEXT = 32


class Transformer(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text):
        x = self.tokens(text[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--compression", default="auto")
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()
logging.basicConfig(format="%(name)s: %(message)s")
logging.getLogger("slimgrad").setLevel(logging.INFO)

device = "cuda" if torch.cuda.is_available() else "cpu"
node_size = int(os.environ["LOCAL_WORLD_SIZE"])
shape = int(os.environ["WORLD_SIZE"]) // node_size, node_size
mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))

torch.manual_seed(0)  # FSDP does not broadcast the first weights.
model = Transformer()
for module in (*model.layers, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
hook = slimgrad.register_fsdp_hook(model, optimizer, args.compression)  # The one new line.

text = torch.tensor(list(Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes()))
windows = text.unfold(0, CONTEXT + 1, 1)
torch.manual_seed(dist.get_rank())
for step in range(1, args.steps + 1):
    loss = model(windows[torch.randint(len(windows), (8,))].to(device))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)

dist.barrier()
dist.destroy_process_group()
