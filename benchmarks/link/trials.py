"""What the ranks measure. Each trial returns plain values."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.convergence.catalog import TASKS
from benchmarks.convergence.tasks import CNN, ByteGPT, rate_factor
from benchmarks.link import network
from benchmarks.link.contenders import LIMIT, OURS, WITH_ADAMW, plain
from slimgrad.plan.timing import seconds

_ENOUGH = 6  # Seconds of one contender on one link. The slowest steps vary the least.

RACES = {  # The grid of rate and momentum, and the contenders.
    "cnn": (
        [(0.3, 0.9), (0.55, 0.5)],
        ["dense", "fp16", "PowerSGD, rank 1", "PowerSGD, rank 2", OURS[0]],
    ),
    "gpt": ([(0.006, 0.5), (0.012, 0.8)], ["dense", "fp16", "auto"]),
}


class Loss(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, loss: Callable[[Any, Any], torch.Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Any) -> torch.Tensor:
        return self.loss(self.model, batch)


def _resnet18() -> torch.nn.Module:
    import transformers as hf

    config = hf.ResNetConfig(hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic")
    return Loss(hf.ResNetModel(config), lambda model, x: model(x).pooler_output.square().mean())


MODELS = {
    "ResNet-18": (_resnet18, lambda: torch.randn(4, 3, 224, 224)),
    "GPT": (lambda: ByteGPT(384, 6, 6, context=128), lambda: torch.randint(256, (4, 129))),
}


def rates(engine: Any, rank: int) -> dict[str, float]:
    found = {}
    for link, bits in network.LINKS.items():
        network.shape(bits)
        found[link] = network.plain_transfer(rank, int((bits or 1e9) / 8), engine.barrier)
    return found


def steps(engine: Any, rank: int, rounds: int) -> dict[str, Any]:
    """Contenders take steps in turn. Return the limit's seconds, and the others' ratios to it."""
    found: dict[str, Any] = {}
    for name, (build, draw) in MODELS.items():
        network.shape(None)
        takers = {}
        for contender, wrap in {LIMIT: plain, **engine.contenders}.items():
            torch.manual_seed(0)
            model = build()
            takers[contender] = wrap(model, torch.optim.SGD(model.parameters(), 0.01, 0.9))
        torch.manual_seed(rank)
        for take, _ in product(takers.values(), range(3)):
            take(draw())
        found[name] = {"parameters": sum(p.numel() for p in model.parameters())}
        for link, bits in network.LINKS.items():
            network.shape(bits)
            times = _in_turn(engine, takers, draw, rounds)
            found[name][link] = {
                contender: statistics.median(
                    t / base for t, base in zip(own, times[LIMIT], strict=False)
                )
                for contender, own in times.items()
            } | {"seconds": statistics.median(times[LIMIT])}
    return found


def _in_turn(engine: Any, takers: dict, draw: Callable, rounds: int) -> dict[str, list[float]]:
    def together(take: Callable, batch: Any) -> None:
        take(batch)
        engine.barrier()

    times: dict[str, list[float]] = {contender: [] for contender in takers}
    for _ in range(rounds):
        for contender, take in takers.items():
            batch, spent = draw(), contender != LIMIT and sum(times[contender]) > _ENOUGH
            if not engine.of_rank_0(spent):
                engine.barrier()
                times[contender].append(seconds(partial(together, take, batch)))
    return times


def adamw(engine: Any, rank: int, rounds: int) -> dict[str, dict[str, float]]:
    """Contenders take turns of several steps."""

    def draw() -> torch.Tensor:
        return torch.randint(256, (2, 129))

    def turn(name: str) -> float:
        take = takers[name]
        engine.barrier()
        for _ in range(2):
            take(draw())
        return seconds(lambda: [take(draw()) for _ in range(8)]) / 8

    takers = {LIMIT: plain, WITH_ADAMW: partial(engine.wrap, WITH_ADAMW)}
    for name, wrap in takers.items():
        torch.manual_seed(0)
        model = ByteGPT(512, 4, 8, context=128)
        takers[name] = wrap(model, torch.optim.AdamW(model.parameters(), 1e-4))
    torch.manual_seed(rank)
    for take, _ in product(takers.values(), range(6)):
        take(draw())
    found = {}
    for link, bits in network.SLOW_LINKS.items():
        network.shape(bits)
        times = [{name: turn(name) for name in takers} for _ in range(rounds)]
        found[link] = {
            "seconds": statistics.median(each[LIMIT] for each in times),
            WITH_ADAMW: statistics.median(each[WITH_ADAMW] / each[LIMIT] for each in times),
        }
    return found


def first_step(engine: Any, rank: int, contender: str) -> float:
    """Return the time of day at which the first step ended."""
    task, model = CNN(), CNN().model()
    loss = Loss(model, lambda model, x: model(x).square().mean())
    engine.contenders[contender](loss, task.optimizer(model, 0.1, 0.5))(torch.randn(32, 1, 28, 28))
    return time.time()


def accuracy(engine: Any, rank: int, name: str) -> dict[str, Any]:
    """Tune each contender on the open link, then follow its test score at 100 Mbit/s."""
    task, (grid, contenders) = TASKS[name], RACES[name]

    def train(contender: str, rate: float, momentum: float, split: str) -> list:
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(rank)
        optimizer = task.optimizer(model := task.model(), rate, momentum)
        take = engine.wrap(contender, Loss(model, task.loss), optimizer)
        peak, clock, curve = optimizer.param_groups[0]["lr"], 0.0, []
        for done in range(length := task.steps):
            optimizer.param_groups[0]["lr"] = peak * rate_factor(done, length)
            clock += seconds(partial(take, generator))
            if done + 1 == length or (split == "test" and (done + 1) % 50 == 0):
                with torch.no_grad():
                    curve.append((clock, task.score(model.eval(), split)))
                dist.barrier()
        return curve

    found = {}
    for contender in contenders:
        network.shape(None)
        if contender != "fp16":  # It takes the setting of the line before.
            scores = {setting: train(contender, *setting, "tune")[-1][1] for setting in grid}
            best = engine.of_rank_0(task.best(scores, key=scores.get))
        network.shape(100e6)
        found[contender] = {"setting": best, "curve": train(contender, *best, "test")}
    return found
