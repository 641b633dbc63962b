"""One interface to a training job over nodes, under each engine and ZeRO stage."""

import contextlib
import logging
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from tests.models import Network, Stream, assert_same, flat, sgd

# No size suits 2 or 3 ranks, and some are too small to give every rank a part.
SHAPES = [(19, 23), (1,), (131,), (7, 5, 3, 3), (1, 2, 11)]


class Streamed(Stream):
    def __init__(self):
        super().__init__(SHAPES)

    def forward(self, rank, step, poison=1.0):
        pairs = list(zip(self.parameters(), self.gradients(rank, step), strict=True))
        loss = sum((p * gradient.to(p.dtype)).sum() for p, gradient in pairs)
        return loss + (pairs[0][0][0, 0] * poison if poison != 1 else 0)  # In one rank's shard.


class Real(Network):
    forward = Network.loss


def with_key(spec, key):
    return spec and f"{spec}{',' if ':' in spec else ':'}{key}"


class Job:
    """With no spec, the engine is stock. `clip` and `accumulate` are as the engine spells them."""

    sharded = False

    def __init__(self, ranks, spec, node_size=2, model=Real, optimizer=sgd, **options):
        self.ranks, self.rank, self.node_size = ranks, ranks.rank, node_size
        self.clip, self.accumulate = options.pop("clip", 0.0), options.pop("accumulate", 1)
        self.model = model()
        self.start(
            with_key(spec, f"node_size={node_size}") if node_size else spec, optimizer, **options
        )

    def train(self, steps, **options):
        for step in steps:
            self.optimizer.zero_grad()
            for part in range(self.accumulate):
                with contextlib.nullcontext() if part == self.accumulate - 1 else self.no_sync():
                    loss = self.front(self.rank, step * self.accumulate + part, **options)
                    (loss / self.accumulate).backward()
            self.step()

    def step(self):
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.optimizer.step()

    def weights(self):
        return flat(self.model.parameters())

    def state(self):
        return self.hook.state_dict()

    def stats(self):
        return self.hook.stats()

    def save(self, folder):
        self.hook.save(folder / "slimgrad.pt")
        folder.mkdir(parents=True, exist_ok=True)
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], self._own(folder))

    def load(self, folder):
        model, optimizer = torch.load(self._own(folder))
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        self.hook.load(folder / "slimgrad.pt")

    def _own(self, folder):
        return folder / f"model{self.rank}.pt"


class DDP(Job):
    def start(self, spec, optimizer, **options):
        self.front = DistributedDataParallel(self.model, bucket_cap_mb=0.001, **options)
        self.optimizer, self.no_sync = optimizer(self.model), self.front.no_sync
        self.hook = spec and slimgrad.register_ddp_hook(self.front, self.optimizer, spec)


class Horovod(Job):
    no_sync = contextlib.nullcontext

    def start(self, spec, optimizer, **options):
        options["backward_passes_per_step"] = self.accumulate
        self.hook = self.ranks.wrap(spec, self.model, optimizer(self.model), **options)
        self.front, self.optimizer = self.model, self.hook.optimizer

    def step(self):
        self.optimizer.synchronize()
        with self.optimizer.skip_synchronize():
            super().step()


_meshes = {}


def mesh_of(node_size):
    if node_size not in _meshes:
        shape = dist.get_world_size() // node_size, node_size
        _meshes[node_size] = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    return _meshes[node_size]


class FSDP(Job):
    sharded = True

    def start(self, spec, optimizer, **options):
        for module in (*self.model.children(), self.model):
            fully_shard(module, mesh=mesh_of(self.node_size or 2), **options)
        self.front, self.optimizer = self.model, optimizer(self.model)
        self.hook = spec and slimgrad.register_fsdp_hook(self.model, self.optimizer, spec)

    @contextlib.contextmanager
    def no_sync(self):
        self.model.set_requires_all_reduce(False)
        yield
        self.model.set_requires_all_reduce(True)

    def weights(self):
        return flat(p.full_tensor() for p in self.model.parameters())

    def save(self, folder):
        from torch.distributed import checkpoint

        checkpoint.save(self._distributed(), checkpoint_id=folder)
        self.hook.save(folder / "slimgrad.pt")

    def load(self, folder):
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import set_state_dict

        checkpoint.load(state := self._distributed(), checkpoint_id=folder)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.hook.load(folder / "slimgrad.pt")

    def _distributed(self):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(
            zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True)
        )


class ZeRO(Job):
    def __init__(self, stage, *args, **options):
        self.stage, self.sharded = stage, stage > 0
        super().__init__(*args, **options)

    def start(self, spec, optimizer, **config):
        from tests.ds_plugins.running import build

        config |= {"gradient_clipping": self.clip, "gradient_accumulation_steps": self.accumulate}
        self.engine = build(self.model, spec, self.stage, optimizer=optimizer, **config)

    def train(self, steps, **options):
        from tests.ds_plugins.running import train

        parts = range(self.accumulate)
        train(self.engine, [s * self.accumulate + p for s in steps for p in parts], **options)

    def weights(self):
        from tests.ds_plugins.running import weights

        return weights(self.engine)

    def state(self):
        from tests.ds_plugins.running import synchronizer

        return synchronizer(self.engine).state_dict()

    def stats(self):
        import ds_plugins

        return ds_plugins.stats(self.engine)

    def save(self, folder):
        self.engine.save_checkpoint(folder)

    def load(self, folder):
        assert self.engine.load_checkpoint(folder)[0]


def start(kind, *args, **options):
    if kind.startswith("zero"):
        return ZeRO(int(kind[-1]), *args, **options)
    return {"ddp": DDP, "horovod": Horovod, "fsdp": FSDP}[kind](*args, **options)


def launched_on(ranks, *sizes):
    """Give this rank the environment that a launcher would, on hosts with so many ranks."""
    own = [(place, size) for size in sizes for place in range(size)][ranks.rank]
    if hasattr(ranks, "hvd"):
        return mock.patch.multiple(ranks.hvd, local_rank=lambda: own[0], local_size=lambda: own[1])
    return mock.patch.dict(os.environ, LOCAL_RANK=str(own[0]), LOCAL_WORLD_SIZE=str(own[1]))


@contextlib.contextmanager
def logged():
    lines, log, handler = [], logging.getLogger("slimgrad"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    with mock.patch.object(log, "handlers", [handler]):
        level = log.level
        log.setLevel(logging.INFO)
        yield lines
        log.setLevel(level)


def assert_one_model(job):
    first, *others = job.ranks.gather(job.weights())
    assert first.isfinite().all()
    for other in others:
        assert_same(other, first)


def owed(job):
    """Return each parameter's residual, whole: its mean over the nodes, and the servers'."""
    state = job.state()
    whole = {name: torch.zeros(shape).view(-1) for name, shape in state["shapes"].items()}
    starts = {name: state["ranges"].get(name, [0])[0] for name in whole}
    for name, own in state["state"].get("residual", {}).items():
        nodes = state["ranks"] // state["node_size"]
        whole[name][starts[name] :][: own.numel()] += own.view(-1) / nodes
    for name, served in state["served_state"].get("server_residual", {}).items():
        for at, own in served.items():
            whole[name][starts[name] + at :][: len(own)] += own
    return sum(job.ranks.gather(flat(whole.values())))
