"""Each engine, and each way of training under it.

A contender takes a model, whose forward pass returns the loss, and its optimizer. It returns a
function that takes one step on a batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

Step = Callable[[Any], None]

LIMIT = "no communication"
OURS = ["topk:density=0.01", "topk:density=0.001"]
WITH_ADAMW = "auto:ramp=0"


def plain(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    def step(batch: Any) -> None:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()

    return step


class Horovod:
    def __init__(self) -> None:
        import horovod.torch as hvd

        hvd.init()
        self.hvd, self.barrier, self.close = hvd, hvd.barrier, hvd.shutdown
        self.of_rank_0 = hvd.broadcast_object
        self.contenders = {name: partial(self.wrap, name) for name in ("dense", "fp16", *OURS)}

    def wrap(self, name: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Step:
        if name not in ("dense", "fp16"):
            import hvd_compress

            compression = hvd_compress.from_spec(name, optimizer)
        else:
            compression = getattr(self.hvd.Compression, "none" if name == "dense" else name)
        named = [(f"{name}.{key}", weights) for key, weights in model.named_parameters()]
        return plain(model, self.hvd.DistributedOptimizer(optimizer, named, compression))


class OverGloo:
    barrier = staticmethod(dist.barrier)

    def close(self) -> None:
        dist.destroy_process_group()

    def of_rank_0(self, item: Any) -> Any:
        dist.broadcast_object_list(items := [item])
        return items[0]


class DeepSpeed(OverGloo):
    def __init__(self) -> None:
        import deepspeed

        # Otherwise ranks on one machine reduce through shared memory, and not over the link.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.utils.logger.setLevel("ERROR")
        deepspeed.init_distributed("gloo")
        self.contenders = {name: partial(self.wrap, name) for name in ("dense", "bf16", *OURS)}

    def wrap(self, name: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Step:
        stock = {"dense": {}, "bf16": {"communication_data_type": "bf16"}}
        entry = stock.get(name, {"compressed_communication": name})
        if "compressed_communication" in entry:
            from ds_plugins import initialize
        else:
            from deepspeed import initialize
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, **entry}
        engine = initialize(model=model, optimizer=optimizer, config=config)[0]

        def step(batch: Any) -> None:
            engine.backward(engine(batch))
            engine.step()

        return step


class DDP(OverGloo):
    def __init__(self) -> None:
        dist.init_process_group("gloo")
        names = "dense", "fp16", "PowerSGD, rank 1", "torch.topk", *OURS
        self.contenders = {name: partial(self.wrap, name) for name in names}

    def wrap(self, name: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Step:
        # PowerSGD starts collectives in callbacks, and Gloo needs them in one order: one bucket.
        size = 1000 if name.startswith("PowerSGD") else None
        ddp = torch.nn.parallel.DistributedDataParallel(
            model, forward_sync_buffers=False, gradient_as_bucket_view=True, bucket_cap_mb=size
        )
        if name == "fp16":
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif name.startswith("PowerSGD"):
            state = powerSGD_hook.PowerSGDState(None, int(name.split()[-1]), start_powerSGD_iter=2)
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif name == "torch.topk":
            ddp.register_comm_hook(({}, []), _per_tensor_topk)
        elif name != "dense":
            import slimgrad

            slimgrad.register_ddp_hook(ddp, optimizer, name)
        return plain(ddp, optimizer)


def _per_tensor_topk(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Error feedback at density 0.01, with fp32 values, int32 indices and an all-gather each."""
    (residuals, waiting), future, sent = state, torch.futures.Future(), []
    for weights, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        if weights not in residuals:
            residuals[weights] = torch.zeros(weights.numel())
        residual = residuals[weights].add_(gradient.view(-1))
        indices = residual.abs().topk(max(len(residual) // 100, 1), sorted=False).indices
        message = torch.stack([indices.int(), residual[indices].view(torch.int32)])
        residual[indices] = 0
        received = [torch.empty_like(message) for _ in range(dist.get_world_size())]
        sent.append(
            (gradient.view(-1), received, dist.all_gather(received, message, async_op=True))
        )
    waiting.append((future, bucket.buffer(), sent))
    while bucket.is_last() and waiting:
        earlier, buffer, sent = waiting.pop(0)
        buffer.zero_()
        for gradient, received, work in sent:
            work.wait()
            for indices, values in received:
                gradient.index_add_(0, indices, values.view(torch.float32) / len(received))
        earlier.set_result(buffer)
    return future


ENGINES = {"Horovod": Horovod, "DeepSpeed": DeepSpeed, "DDP": DDP}
