"""Training the GPT under DDP. The ranks may share a GPU, so nothing is timed."""

from functools import partial

import torch
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from benchmarks.gpu import gpt
from benchmarks.gpu.ranks import Job, assert_identical


def train(spec: str, saving: str, job: Job) -> str:
    size = gpt.SMALL if job.small else gpt.FULL
    model = gpt.build(size, job.device, saving)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = gpt.adamw(model, size)
    hook = slimgrad.register_ddp_hook(wrapped, optimizer, spec) if spec else None
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * size.steps), 1 - step / size.steps)
    )
    first = gpt.held_out_loss(model, size, job.device)
    for step in range(size.steps):
        gpt.train_step(wrapped, optimizer, gpt.batch(size, job.device, job.rank, step))
        schedule.step()
    assert_identical(list(model.parameters()))
    line = (
        f"held-out loss {first:.3f} to {(last := gpt.held_out_loss(model, size, job.device)):.3f}"
    )
    assert last < first, line
    if hook:
        line += f", {hook.stats()['dense_bytes'] / hook.stats()['bytes_sent']:.0f}x fewer bytes"
        hook.remove()
    return line


CASES = {
    "stock": partial(train, "", ""),
    "auto": partial(train, "auto", ""),
    "topk": partial(train, "topk", ""),
    "auto and DropIT": partial(train, "auto", "auto"),
}
