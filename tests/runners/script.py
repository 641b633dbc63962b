"""A script that knows nothing of slimgrad: ``script.py ENGINE FOLDER [options]``.

Rank 0 alone saves, every 4 steps. At the end it writes the weights to FOLDER/NAME.pt.
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("engine")
parser.add_argument("folder", type=Path)
parser.add_argument("--local_rank")
parser.add_argument("--name", default="end")
parser.add_argument("--resume", type=int, default=0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--kill-after", type=int, help="the save at this step, and a barrier")
parser.add_argument("--save-every", type=int, default=4)
parser.add_argument("--slow-rank", type=int)
parser.add_argument("--sgd", action="store_true")
parser.add_argument("--all-read", action="store_true", help="every rank calls state_dict()")


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(24, 96), nn.Tanh(), nn.Linear(96, 6))


def optimize(model, args):
    if args.sgd:
        return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return torch.optim.AdamW(model.parameters(), 0.01)


def main(args):
    model, barrier = network(args.seed), dist.barrier
    path = args.folder / f"step{args.resume}.pt"
    saved = torch.load(path) if args.resume else None
    if args.engine == "horovod":
        import horovod.torch as hvd

        hvd.init()
        optimizer = hvd.DistributedOptimizer(optimize(model, args), model.named_parameters())
        front, rank, barrier = model, hvd.rank(), lambda: hvd.allreduce(torch.ones(1))
    elif args.engine == "deepspeed":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {"train_micro_batch_size_per_gpu": 1, "compressed_communication": "fp16"}
        optimizer = optimize(model, args)
        front = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        rank = dist.get_rank()
    else:
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        if args.engine == "fsdp":
            for module in model[0], model[2], model:
                fully_shard(module)
            front, optimizer = model, optimize(model, args)
        elif args.sgd:  # In either order.
            optimizer, front = optimize(model, args), nn.parallel.DistributedDataParallel(model)
        else:
            front, optimizer = nn.parallel.DistributedDataParallel(model), optimize(model, args)

    def state():
        if args.engine != "fsdp":
            return (
                [model.state_dict(), optimizer.state_dict()] if rank == 0 or args.all_read else None
            )
        from torch.distributed.checkpoint import state_dict as sd

        options = sd.StateDictOptions(full_state_dict=True)
        return sd.get_state_dict(model, optimizer, options=options)

    if saved and args.engine == "fsdp":
        from torch.distributed.checkpoint import state_dict as sd

        parts = {"model_state_dict": saved[0], "optim_state_dict": saved[1]}
        options = sd.StateDictOptions(full_state_dict=True)
        sd.set_state_dict(model, optimizer, **parts, options=options)
    elif saved:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])

    for step in range(args.resume + 1, 21):
        optimizer.param_groups[0]["lr"] = 0.02 / step**0.5
        x = torch.randn(8, 24, generator=torch.Generator().manual_seed(100 * step + rank))
        time.sleep(0.05 * (rank == args.slow_rank))
        loss = (front(x) - x[:, :6]).square().mean()
        if args.engine == "deepspeed":
            front.backward(loss)
            front.step()
        else:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step % args.save_every == 0:
            content = state()
            if rank == 0:
                torch.save(content, args.folder / f"step{step}.pt")
        if step == args.kill_after:
            barrier()
            time.sleep(2)
            os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:
        torch.save(content[0], args.folder / f"{args.name}.pt")


def spawned(rank, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    main(args)


if __name__ == "__main__":
    args = parser.parse_args()
    if args.engine == "spawn":
        torch.multiprocessing.spawn(spawned, (args,), 2)
    else:
        main(args)
