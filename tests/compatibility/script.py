"""A script for the runners and the flag. It asserts what they are to have done to it."""

import argparse
import sys
from pathlib import Path

import torch

from tests.compatibility.job import DeepSpeedJob, Job, configuration, flat
from tests.compatibility.probe import Probe, assert_settings
from tests.compatibility.released import AFTER, METHODS, Saved, assert_reached

NAME = "topk_keys"


def with_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
    record = Saved("deepspeed", "methods", NAME, 2).record("unbroken")
    job = DeepSpeedJob(args.local_rank, METHODS[NAME], METHODS[NAME].spec, 2, deepspeed.initialize)
    job.train(range(AFTER.stop), record["seed"])
    assert_reached(job.weights(), record)
    model = Probe()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    deepspeed.initialize(None, model, optimizer, config=configuration(None) | {"dropit": 0.9})
    assert_settings(model, 0.9)
    return args.local_rank


def with_horovod():
    import horovod.torch as hvd

    hvd.init()
    if args.mode != "dropit":
        record = Saved("horovod", "methods", NAME, None).record("unbroken")
        job = Job(hvd.rank(), METHODS[NAME])
        job.front = job.model
        job.optimizer = hvd.DistributedOptimizer(
            job.optimizer, job.model.named_parameters(), compression=hvd.Compression.fp16
        )
        job.train(range(AFTER.stop), record["seed"])
        assert_reached(flat(job.model.parameters()), record)
    if args.mode != "flag":
        model = Probe()
        model.bias = torch.nn.Parameter(torch.zeros(1))  # The spec excludes one.
        hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters())
        if args.mode == "dropit":
            assert_settings(model, 0.5)
        else:
            assert_settings(model, 0.9, "quantize", "bf16")
    return hvd.rank()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=["deepspeed", "both", "dropit", "flag"])
    parser.add_argument("--done", type=Path)
    parser.add_argument("--local_rank", type=int)
    if "flag" in sys.argv:
        import hvd_compress

        assert hvd_compress.add_argument(parser).dest == "compression"
        hvd_compress.add_argument(parser=(other := argparse.ArgumentParser()))
        assert other.parse_args([]).compression.method == "none"
        args = parser.parse_args()
        assert (args.compression.method, args.compression.density) == ("topk", 0.1)
    else:
        args = parser.parse_args()
    rank = with_deepspeed() if args.mode == "deepspeed" else with_horovod()
    (args.done / str(rank)).touch()
