"""Times the kernels and a GPT's steps on this machine's GPU, and trains on ranks that share it."""

import argparse
import logging
import sys

import torch

from benchmarks.gpu import kernels, ranks, steps
from benchmarks.gpu.gpt import FULL, SMALL

RANKS = {"training": 2, "ddp": 2, "fsdp": 4, "deepspeed": 4}
PARTS = "kernels", "steps", *RANKS


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--small", action="store_true", help="tiny sizes, which suit a CPU too")
    parser.add_argument("--backend", choices=["nccl", "gloo"], help="default: nccl, with a GPU")
    parser.add_argument("--cases", default="", help="a pattern for those that the ranks run")
    args = parser.parse_args()
    logging.getLogger("slimgrad").setLevel(logging.ERROR)
    gpu = torch.cuda.is_available()
    if not (gpu or args.small):
        sys.exit("torch sees no GPU. With --small, this runs on the CPU.")
    device = torch.device("cuda", 0) if gpu else torch.device("cpu")
    backend, failed = args.backend or ("nccl" if gpu else "gloo"), []
    print(f"{torch.cuda.get_device_name() if gpu else 'CPU'}, torch {torch.__version__}")
    for part in args.only or PARTS:
        if part == "kernels":
            kernels.report(device, args.small)
        elif part == "steps":
            steps.report(device, SMALL if args.small else FULL)
        elif not ranks.launch(part, RANKS[part], backend, args.small, args.cases):
            failed.append(part)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
