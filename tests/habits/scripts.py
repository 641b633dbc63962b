"""A small regression, trained as a script would train it under each engine."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from tests.models import adam, assert_same, flat, seeded
from tests.nodes.jobs import mesh_of

KINDS = {"DDP": ["ddp", "fsdp"], "Horovod": ["horovod"], "DeepSpeed": ["zero0"]}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.body, self.head = nn.Linear(24, 64), nn.Linear(64, 6)

    def forward(self, rank, step, weight=1.0, rows=16):
        x = torch.randn(rows, 24, generator=seeded(rank, step)).to(self.body.weight.dtype)
        return weight * (self.head(self.body(x).tanh()) - x[:, :6]).square().mean()


class Script:
    """With no spec, the engine is stock. `optimizer` may make a list."""

    def __init__(self, kind, ranks, spec, optimizer=adam, buffers=False, unused=False, **config):
        self.kind, self.ranks, self.rank = kind, ranks, ranks.rank
        self.model = self.front = Regression()
        if buffers:
            self.model.register_buffer("table", torch.ones(3))
        if kind.startswith("zero"):
            from tests.ds_plugins.running import build, synchronizer

            self.front = build(self.model, spec, int(kind[-1]), optimizer=optimizer, **config)
            self.optimizer, self.hook = self.front.optimizer, spec and synchronizer(self.front)
        elif kind == "horovod":
            own = optimizer(self.model)
            self.hook = ranks.wrap(spec, self.model, own)
            self.optimizer = self.hook.optimizer
        elif kind == "fsdp":
            fully_shard(self.model, mesh=mesh_of(1))
            self.optimizer = optimizer(self.model)
            self.hook = spec and slimgrad.register_fsdp_hook(self.model, self.optimizer, spec)
        else:
            self.front = DistributedDataParallel(self.model, find_unused_parameters=unused)
            self.optimizer = optimizer(self.model)
            self.hook = spec and slimgrad.register_ddp_hook(self.front, self.optimizer, spec)

    def backward(self, step, weight=1.0):
        loss = self.front(self.rank, step, weight)
        self.front.backward(loss) if self.kind.startswith("zero") else loss.backward()
        if self.kind == "horovod":
            self.optimizer.synchronize()

    def step(self):
        if self.kind.startswith("zero"):
            return self.front.step()
        for each in self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]:
            with getattr(each, "skip_synchronize", nullcontext)():
                each.step()
            each.zero_grad()
        return None

    def train(self, steps, before_step=lambda: None):
        for step in steps:
            self.backward(step)
            before_step()
            self.step()

    def clip(self):
        return nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    def collective(self):
        """One of the script's own, as for logging the loss. Under Horovod it has no name."""
        own = torch.ones(5)
        if self.kind == "horovod":
            own = self.ranks.hvd.allreduce(own, op=self.ranks.hvd.Sum)
        else:
            dist.all_reduce(own)
        assert own.tolist() == [self.ranks.size] * 5

    def weights(self):
        self.model.eval().train()
        return flat(getattr(p, "to_local", p.detach)() for p in self.model.parameters())

    def score(self):
        model = Regression()
        nn.utils.vector_to_parameters(self.weights(), list(model.parameters())[::-1])
        return model(0, -1, rows=1024).item()

    def assert_in_step(self):
        first, *others = self.ranks.gather(self.weights())
        assert first.isfinite().all()
        for other in others:
            assert_same(other, first)

    def method(self):
        return self.hook.state_dict()["method"]

    def saving(self):
        stats = self.hook.stats()
        return stats["dense_bytes"] / stats["bytes_sent"]


class _Asked(BaseException):
    """Stands in for the ranks, and ends a case as soon as it has named its kinds."""


def scripts(ranks, *only):
    """Give a maker of scripts for each kind that this launch can run."""
    kinds = {name: [k for k in KINDS[name] if k in only or not only] for name in KINDS}
    if ranks is _Asked:
        raise _Asked(*(name.lower() for name in kinds if kinds[name]))
    own = kinds[type(ranks).__name__]
    assert own, f"this engine has none of {only}, so the case would check nothing"
    return [partial(Script, kind, ranks) for kind in own]


def engines_of(case):
    """Return the engines that a case serves. It must call `scripts` before it uses its ranks."""
    try:
        case(_Asked)
    except _Asked as answer:
        if answer.args:
            return answer.args
    raise AssertionError(f"{case} makes no script under any engine")
