"""An ordinary Horovod script: a CNN on scikit-learn's digits. It knows nothing of slimgrad."""

import argparse

import horovod.torch as hvd
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--sgd", action="store_true", help="in place of AdamW")
parser.add_argument("--lr", type=float, help="default: 0.001, or 0.03 for SGD")
args = parser.parse_args()

hvd.init()
torch.set_num_threads(1)
torch.manual_seed(0)

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
train, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
sampler = DistributedSampler(train, hvd.size(), hvd.rank())
loader = DataLoader(train, batch_size=32, sampler=sampler)

model = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, padding=1),
    nn.GroupNorm(8, 64),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(1024, 128),
    nn.ReLU(),
    nn.Linear(128, 10),
)
if args.sgd:
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr or 0.03, momentum=0.5)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr or 0.001)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

for epoch in range(args.epochs):
    model.train()
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    schedule.step()

    if hvd.rank() == 0:
        model.eval()
        x, y = test[:]
        with torch.no_grad():
            accuracy = (model(x).argmax(1) == y).float().mean()
        print(f"epoch {epoch + 1}: test accuracy {accuracy:.1%}", flush=True)
