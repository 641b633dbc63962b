"""Plain PyTorch: the DDP hook, DropIT, and a method of the script's own.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 examples/ddp/train.py --compression levels:bits=2
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import slimgrad


def encode(x, bits):
    """Round to 2**bits evenly spaced levels. The message is their spacing, then their numbers."""
    spacing = (x.abs().mean() * 4 / 2**bits).clamp(min=1e-30)
    levels = (x / spacing + 2 ** (bits - 1)).clamp(0, 2**bits - 1).byte()
    rows = nn.functional.pad(levels, (0, -len(x) % 8)).view(-1, 8 // bits)
    packed = (rows << torch.arange(0, 8, bits, device=x.device)).sum(1).byte()
    return torch.cat([spacing.view(1).view(torch.uint8), packed])


def decode(message, size, bits):
    levels = message[4:, None] >> torch.arange(0, 8, bits, device=message.device) & 2**bits - 1
    return (levels.flatten()[:size] - 2 ** (bits - 1) + 0.5) * message[:4].view(torch.float32)


slimgrad.register_method("levels", encode, decode, bits=4)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--compression", default="auto")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels, order = pixels.float() / 16, torch.randperm(len(labels))
testing, training = order[:360], order[360:]

model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
slimgrad.apply_dropit(model, "auto")
ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
hook = slimgrad.register_ddp_hook(ddp, optimizer, args.compression)

torch.manual_seed(dist.get_rank())
for picks in training[torch.randint(len(training), (300, 32))]:
    optimizer.zero_grad()
    nn.functional.cross_entropy(ddp(pixels[picks]), labels[picks]).backward()
    optimizer.step()

if dist.get_rank() == 0:
    correct = model.eval()(pixels[testing]).argmax(1) == labels[testing]
    saving = hook.stats()["dense_bytes"] / hook.stats()["bytes_sent"]
    print(f"test accuracy {correct.float().mean():.1%}, with {saving:.1f}x fewer bytes")
dist.destroy_process_group()
