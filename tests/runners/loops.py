"""Loops that make a restart hard. Each runs twice in one process, the second time from step 3."""

import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.models import assert_same, seeded


def fit(habit, resume):
    torch.manual_seed(len(habit))
    model = nn.Sequential(nn.Linear(24, 40), nn.Linear(40, 6))
    front, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), 0.01)
    if resume:
        for part, saved in zip((model, optimizer), torch.load(f"{habit}.pt"), strict=True):
            part.load_state_dict(saved)
    for step in range(3 if resume else 0, 14):
        if habit == "clamp":
            model[0].weight.data.clamp_(-0.1, 0.1)
        if habit == "adds a group" and step == 3:
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        x = torch.randn(8, 24, generator=seeded(step, dist.get_rank()))
        optimizer.zero_grad()
        front(x).square().mean().backward()
        optimizer.step()
        if habit == "gan":
            front(x).sum().backward()
        if dist.get_rank() == 0:
            nn.Tanh()(x)  # As a metric is.
            if step == 2:
                torch.save([model.state_dict(), optimizer.state_dict()], f"{habit}.pt")
    dist.barrier()
    result = {name: weights.clone() for name, weights in model.state_dict().items()}
    if habit == "exports the best" and not resume:
        model.load_state_dict(torch.load(f"{habit}.pt")[0])
        torch.save(model.state_dict(), f"best{dist.get_rank()}.pt")
    if habit == "saves in a thread" and not resume:
        thread = threading.Thread(target=torch.save, args=(result, f"own{dist.get_rank()}.pt"))
        thread.start()
        thread.join()
        assert_same(torch.load(f"own{dist.get_rank()}.pt"), result)
    return result


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for habit in "clamp", "gan", "adds a group", "exports the best", "saves in a thread":
        print("HABIT", habit)
        assert_same(fit(habit, resume=False), fit(habit, resume=True))
