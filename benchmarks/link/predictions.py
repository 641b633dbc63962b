"""What slimgrad.plan predicts for the steps that were timed."""

import torch

from benchmarks.link.contenders import OURS
from benchmarks.link.network import LINKS
from benchmarks.link.report import Steps
from slimgrad import parse_spec
from slimgrad.plan import compressed, prediction, stock
from slimgrad.plan.job import Job


def predict(steps: Steps) -> Steps:
    """Return ratios to the limit, as in `steps`, on the shaped links."""
    torch.set_num_threads(1)
    found: Steps = {engine: {} for engine in steps}
    for model, first in next(iter(steps.values())).items():
        job = Job(first["parameters"], 2, optimizer="sgd")
        costs = {n: stock.dense(job, "cpu", half=n != "dense") for n in ("dense", "fp16", "bf16")}
        costs |= {name: compressed.cost(parse_spec(name), job, "cpu") for name in OURS}
        for engine in steps:
            found[engine][model] = {}
            for link in filter(LINKS.get, LINKS):
                timed = steps[engine][model][link]
                limit, overlaps = timed["seconds"], engine != "DeepSpeed"
                setting = prediction.Setting(limit, LINKS[link], 50e-6, overlaps)
                found[engine][model][link] = {
                    name: prediction.step_time(costs[name], setting) / limit
                    for name in timed
                    if name in costs
                }
    return found
