"""Short checks under Horovod."""

from functools import partial

import torch

from benchmarks.gpu import gpt
from benchmarks.gpu.ddp import bucketed, falling, optimizer_for, saving, size_of
from benchmarks.gpu.ranks import Job


def build(job: Job) -> str:
    import horovod.torch as hvd

    built = {"CUDA": hvd.cuda_built(), "NCCL": hvd.nccl_built(), "MPI": hvd.mpi_built()}
    line = ", ".join(f"{'with' if has else 'no'} {name}" for name, has in built.items())
    assert job.device.type == "cpu" or built["NCCL"], f"{line}. Run python -m hvd_compress.install"
    return line


def trains(spec: str, job: Job) -> str:
    import horovod.torch as hvd

    import hvd_compress

    size, spec = size_of(job), spec.format(node_size=job.ranks // 2)
    model = gpt.build(size, job.device)
    optimizer = optimizer_for(spec, model, job)
    compression = hvd_compress.from_spec(bucketed(spec), optimizer)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)
    texts = (gpt.batch(size, job.device, job.rank, step) for step in range(size.steps))
    losses = [gpt.train_step(model, optimizer, text) for text in texts]
    compression.average_parameters()
    own = torch.cat([p.detach().flatten() for p in model.parameters()])
    differences = int((own != hvd.broadcast(own, 0, name="weights")).sum())
    assert not differences, f"the replicas differ in {differences} entries"
    line = f"{falling(losses)}, {saving(compression.stats())}"
    compression.remove()
    return line


_SPECS = "topk", "topk:two_way=true,values=int8", "threshold", "liec:period=4", "momentum_delta"
CASES = {
    "the build": build,
    "auto trains": partial(trains, "auto"),
    "auto trains over nodes": partial(trains, "auto:node_size={node_size}"),
    **{f"{spec} trains": partial(trains, spec) for spec in (*_SPECS, "drift", "none")},
}
