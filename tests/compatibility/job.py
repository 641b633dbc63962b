"""A user's training script under each engine. The fixtures depend on every number here."""

import functools
import random

import torch
from torch.nn.parallel import DistributedDataParallel

import slimgrad

ENTRIES = 9 * 17 + 9 + 4 * 9
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=2**-6, momentum=0.9),
    # With the usual eps, all entries of Adam's first step tie.
    "adamw": functools.partial(torch.optim.AdamW, lr=2**-5, eps=0.25),
}


def noise(shape, *key):
    """Exact in fp32, within ±1, and the same on any CPU and with any torch."""
    stream = random.Random(repr(key))
    whole = [int(stream.random() * 2**21) - 2**20 for _ in range(torch.Size(shape).numel())]
    return torch.tensor(whole, dtype=torch.float32).view(shape) / 2**20


def encode(x, step, levels, floor):
    rounded = (x / step).floor() if floor else (x / step).round()
    return rounded.clamp(-levels, levels).char().view(torch.uint8)


def decode(message, size, step, levels, floor):
    return message.view(torch.int8)[:size] * step


@functools.cache
def register_grid():
    slimgrad.register_method("grid", encode, decode, step=0.5, levels=127, floor=False)


class Part(torch.nn.Module):
    def __init__(self, label, **shapes):
        super().__init__()
        self.label = label
        for name, shape in shapes.items():
            setattr(self, name, torch.nn.Parameter(noise(shape, label, name) / 8))

    def forward(self, key, pull, jitter):
        loss = 0
        for name, weights in self.named_parameters():
            gradient = noise(weights.shape, self.label, name, *key)
            gradient += pull * weights.detach().float()
            if jitter:
                gradient *= 1 + noise(weights.shape, name, *key, jitter) * 2**-21
            loss = loss + (weights * gradient.to(weights.dtype)).sum()
        return loss


class Model(torch.nn.Module):
    """Its gradients are given entry by entry, so no order of summation enters them."""

    def __init__(self):
        super().__init__()
        self.body = Part("body", weight=(9, 17), bias=(9,))
        self.head = Part("head", weight=(4, 9))

    def forward(self, *given):
        return self.body(*given) + self.head(*given)


class Job:
    def __init__(self, rank, case):
        register_grid()
        self.rank, self.model = rank, Model()
        self.optimizer = OPTIMIZERS[case.optimizer](self.model.parameters())
        # Where replicas differ, it matters at which weights a gradient is taken.
        local = case.method in ("drift", "cser", "liec", "auto") and case.dtype == "fp32"
        self.pull = 0.5 if local else 0.0

    def train(self, steps, seed, jitter=0):
        for step in steps:
            self.step((seed, self.rank, step), self.pull, jitter)

    def step(self, *given):
        self.optimizer.zero_grad()
        self.front(*given).backward()
        self.optimizer.step()

    def stats(self):
        return self.compression.stats()

    def weights(self):
        self.compression.average_parameters()
        return flat(self.model.parameters())

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.compression.save(folder / "compression.pt")
        own = {"state": self.compression.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(own, folder / f"rank_{self.rank}.pt")
        if self.rank == 0:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], folder / "model.pt")

    def load_without_state(self, folder):
        model, optimizer = torch.load(folder / "model.pt", weights_only=True)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)

    def load(self, folder):
        self.load_without_state(folder)
        self.compression.load(folder / "compression.pt")

    def load_state_dict(self, folder):
        self.load_without_state(folder)
        own = torch.load(folder / f"rank_{self.rank}.pt", weights_only=True)
        self.optimizer.load_state_dict(own["optimizer"])
        self.compression.load_state_dict(own["state"])


class DDPJob(Job):
    def __init__(self, rank, case, spec, hook=slimgrad.register_ddp_hook):
        super().__init__(rank, case)
        self.front = DistributedDataParallel(self.model)
        self.compression = hook(self.front, self.optimizer, spec)


class HorovodJob(Job):
    def __init__(self, rank, case, spec, make=None):
        import horovod.torch as hvd

        import hvd_compress

        super().__init__(rank, case)
        self.front = self.model
        self.compression = (make or hvd_compress.from_spec)(spec, self.optimizer)
        self.optimizer = hvd.DistributedOptimizer(
            self.optimizer, self.model.named_parameters(), compression=self.compression
        )


def configuration(entry, stage=0, dtype="fp32"):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 500,
            "stage3_param_persistence_threshold": 10,
        },
        "bf16": {"enabled": dtype == "bf16"},
        "compressed_communication": entry,
    }


class DeepSpeedJob(Job):
    def __init__(self, rank, case, spec, stage=0, initialize=None):
        import ds_plugins

        super().__init__(rank, case)
        self.narrow = case.dtype != "fp32"
        self.engine, *_ = (initialize or ds_plugins.initialize)(
            model=self.model,
            optimizer=self.optimizer,
            config=configuration(spec, stage, case.dtype),
        )

    def step(self, *given):
        self.engine.backward(self.engine(*given))
        self.engine.step()

    def stats(self):
        import ds_plugins

        return ds_plugins.stats(self.engine)

    def weights(self):
        import deepspeed

        parameters = list(self.model.parameters())
        if self.narrow:  # bf16 would hide small differences, and make others large.
            return flat(map(deepspeed.utils.safe_get_full_fp32_param, parameters))
        self.engine.eval()
        with deepspeed.zero.GatheredParameters(parameters):
            return flat(parameters)

    def save(self, folder):
        self.engine.save_checkpoint(str(folder))

    def load(self, folder):
        assert self.engine.load_checkpoint(str(folder))[0] is not None

    def load_without_state(self, folder):
        for file in folder.glob("*/slimgrad_rank_*.pt"):
            file.unlink()
        self.load(folder)


def start(saved, rank, spec):
    if saved.engine == "deepspeed":
        return DeepSpeedJob(rank, saved.case, spec, saved.stage)
    return {"ddp": DDPJob, "horovod": HorovodJob}[saved.engine](rank, saved.case, spec)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
