"""One interface to each way of running ranks, so that a test is written once."""

import gc
import sys
import time
import weakref
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from benchmarks.in_process import Compressed
from slimgrad.comm.transport import TorchTransport
from slimgrad.synchronizer import Synchronizer
from tests.models import FRONTS, Stream, sgd

CALLS = "stats", "state_dict", "load_state_dict", "save", "load", "average_parameters", "remove"


class OverTransport:
    def __init__(self, transport):
        self.transport, self.rank, self.size = transport, transport.rank, transport.size

    def wrap(self, spec, model, optimizer):
        return Compressed(spec, self.transport, optimizer, model.named_parameters())

    def gather(self, tensor):
        message = tensor.detach().contiguous().view(-1).view(torch.uint8)
        joined = self.transport.all_gather("test", message, [len(message)] * self.size)()
        return list(joined.view(tensor.dtype).view(self.size, *tensor.shape))


def start(spec, transport, optimizer=sgd, model=None):
    """Give a rank in this process its model, and what drives it."""
    model = model or Stream()
    return model, OverTransport(transport).wrap(spec, model, optimizer(model))


class Gloo(OverTransport):
    def __init__(self):
        dist.init_process_group("gloo")
        super().__init__(TorchTransport())

    def close(self):
        gc.collect()  # Or cycles keep groups alive, whose threads may abort the exit.
        dist.destroy_process_group()


class DDP(Gloo):
    def wrap(self, spec, model, optimizer):
        """With no spec, this is stock DDP."""
        model.forward = lambda compute: compute()
        FRONTS[model] = DistributedDataParallel(model, bucket_cap_mb=0.001, init_sync=False)
        hook = spec and slimgrad.register_ddp_hook(FRONTS[model], optimizer, spec)
        calls = {name: getattr(hook, name) for name in CALLS if hook}
        return SimpleNamespace(
            optimizer=optimizer, step=optimizer.step, synchronize=lambda: None, **calls
        )


def sleep_while_waiting(hvd):
    """Horovod spins. With more ranks than cores, that slows those that it waits for."""
    library = hvd.mpi_ops.mpi_lib
    stock = library.horovod_torch_wait_and_clear

    def wait(handle):
        while not library.horovod_torch_poll(handle):
            time.sleep(3e-4)
        stock(handle)

    library.horovod_torch_wait_and_clear = wait


class Horovod:
    def __init__(self):
        import horovod.torch as hvd

        self.hvd = hvd
        hvd.init(process_sets="dynamic")
        sleep_while_waiting(hvd)
        self.rank, self.size = hvd.rank(), hvd.size()

    def wrap(self, spec, model, optimizer, **options):
        """With no spec, this is stock Horovod."""
        import hvd_compress

        calls = {}
        if spec is not None:
            options["compression"] = compression = hvd_compress.from_spec(spec, optimizer)
            calls = {name: getattr(compression, name) for name in CALLS}
        optimizer = self.hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
        calls |= {"step": optimizer.step, "synchronize": optimizer.synchronize}
        return SimpleNamespace(optimizer=optimizer, **calls)

    def gather(self, tensor):
        return list(self.hvd.allgather(tensor.detach()[None].contiguous(), name="test"))

    def close(self):
        self.hvd.shutdown()


class DeepSpeed(Gloo):
    def __init__(self):
        import deepspeed

        # Two settings of a test machine: no minute spent compiling, and fp16 on any CPU.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.utils.logger.setLevel("ERROR")
        deepspeed.init_distributed("gloo")
        OverTransport.__init__(self, TorchTransport())

    def wrap(self, spec, model, optimizer):
        """An engine at ZeRO stage 0, where every method runs."""
        from tests.ds_plugins.running import build, synchronizer

        model.forward = lambda compute: compute()
        given = {p: p.data for p in model.parameters()}
        for p in given:  # DeepSpeed broadcasts contiguous weights only.
            p.data = p.data.contiguous()
        engine = build(model, spec, 0, optimizer=lambda _: optimizer)
        for p, data in given.items():
            p.data = data
        FRONTS[model] = lambda compute: SimpleNamespace(
            backward=partial(engine.backward, engine(compute))
        )
        calls = {name: getattr(synchronizer(engine), name) for name in CALLS}
        return SimpleNamespace(
            optimizer=optimizer,
            step=engine.step,
            skip=engine.step,
            synchronize=lambda: None,
            **calls,
        )


ENGINES = {"horovod": Horovod, "ddp": DDP, "deepspeed": DeepSpeed}


def cleaner(engine):
    """Return a function that takes away what a case has left, without a word to other ranks."""
    attached = weakref.WeakSet()
    Synchronizer.on_attach.append(attached.add)

    def clean_up():
        FRONTS.clear()
        while attached:
            attached.pop().step.close()
        if isinstance(engine, DeepSpeed):  # It keeps a pipeline's.
            sys.modules["deepspeed.utils.groups"].mpu = None

    return clean_up
