"""Building and driving DeepSpeed engines on a rank."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist

import ds_plugins
from benchmarks.in_process import WithSaver
from tests.models import Network, Stream, flat, sgd

SHAPES = [(19, 23), (1,), (131,), (7, 5, 3, 3)]


class Streamed(Stream):
    def __init__(self):
        super().__init__(SHAPES)

    def forward(self, rank, step, poison=1.0):
        pairs = enumerate(zip(self.parameters(), self.gradients(rank, step), strict=True))
        return sum(
            (p * gradient.to(p.dtype) * (poison if i == 2 else 1)).sum()
            for i, (p, gradient) in pairs
        )


class Real(Network):
    forward = Network.loss


def configure(entry, stage, dtype="fp32", zero=None, **more):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 500, **(zero or {})},
        **more,
    }
    if stage == 3:
        config["zero_optimization"].setdefault("stage3_param_persistence_threshold", 10)
    if dtype != "fp32":
        config.setdefault(dtype, {"enabled": True})
    return config | ({"compressed_communication": entry} if entry else {})


def build(model, entry, stage, dtype="fp32", optimizer=sgd, **more):
    config = configure(entry, stage, dtype, **more)
    if not callable(optimizer):
        config["optimizer"] = optimizer
        return ds_plugins.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )[0]
    return ds_plugins.initialize(model=model, optimizer=optimizer(model), config=config)[0]


def train(engine, steps, **options):
    for step in steps:
        engine.backward(engine(dist.get_rank(), step, **options))
        engine.step()


def weights(engine):
    parameters = list(engine.module.parameters())
    with deepspeed.zero.GatheredParameters(parameters):
        return flat(parameters)


def masters(engine):
    """The fp32 weights that the optimizer holds."""
    if engine.zero_optimization():
        return flat(
            [deepspeed.utils.safe_get_full_fp32_param(p) for p in engine.module.parameters()]
        )
    return flat(engine.basic_optimizer.param_groups[0]["params"])


def synchronizer(engine):
    """It has the calls of a `Saver` too."""
    return WithSaver(engine.slimgrad_plugin._reduction.synchronizers[""])


def state(engine):
    saved = synchronizer(engine).snapshot().to_dict()
    return saved | {"stats": saved["stats"]["steps"]}


@contextmanager
def shared_folder():
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    yield Path(folder[0])
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])


def assert_replicas_identical(ranks, engine):
    first, *others = ranks.gather(weights(engine))
    assert all(torch.equal(first, other) for other in others)
