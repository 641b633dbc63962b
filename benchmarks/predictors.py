"""How well momentum-delta's predictors predict: on a stream of known correlation, and in training.

In the stream, gradients are independent noise, so the momentum is exactly AR(1) with correlation
beta, and no update changes a later gradient.
"""

import torch

from benchmarks import records
from benchmarks.convergence.catalog import TASKS
from benchmarks.convergence.training import RANKS, Run, fit, prepare
from benchmarks.harness import markdown
from benchmarks.in_process import Compressed, run_ranks
from slimgrad.checkpoint.saver import Saver
from slimgrad.comm.transport import Transport


class Watched(Compressed):
    """Follows the true momentum beside the coder, to see how much of it Est-K predicted."""

    def __init__(self, spec: str, transport: Transport, optimizer, model) -> None:
        super().__init__(spec, transport, optimizer, model.named_parameters())
        self._named = dict(model.named_parameters())
        self._momenta = {name: torch.zeros_like(p) for name, p in self._named.items()}
        self._steps, self._missed, self._total = 0, 0.0, 0.0

    def step(self) -> None:
        beta, self._steps = self.optimizer.param_groups[0]["momentum"], self._steps + 1
        looking = self._steps > 200 and self._steps % 10 == 0
        before = Saver(self.synchronizer).state_dict()["state"]["unpredicted"] if looking else {}
        for name, p in self._named.items():
            self._momenta[name].mul_(beta).add_(p.grad)
            if looking:
                self._missed += (beta * before[name] + p.grad).square().sum().item()
                self._total += self._momenta[name].square().sum().item()
        super().step()

    @property
    def miss(self) -> float:
        """The squared error of the prediction, over that of predicting zero."""
        return self._missed / self._total


def on_stream(
    settings: str, beta: float, steps: int = 3000, size: int = 10_000
) -> tuple[float, float, Compressed]:
    """Return the squared errors of the decoded momentum and of the weights, and the coder."""

    def rank(transport: Transport) -> tuple[float, float, Compressed]:
        models = [torch.nn.ParameterList([torch.zeros(size)]) for _ in range(2)]
        coded, exact = (torch.optim.SGD(m.parameters(), 1.0, beta) for m in models)
        spec, (p, q) = f"momentum_delta:{settings}", (model[0] for model in models)
        if "estk" in settings:
            coder = Watched(spec, transport, coded, models[0])
        else:
            coder = Compressed(spec, transport, coded, models[0].named_parameters())
        generator, momentum, weights = torch.Generator().manual_seed(0), 0.0, 0.0
        for _ in range(steps):
            q.grad = torch.randn(size, generator=generator)
            p.grad = q.grad.clone()
            coder.step()
            exact.step()
            gap = coded.state[p]["momentum_buffer"] - exact.state[q]["momentum_buffer"]
            momentum += gap.square().mean().item()
            weights += (p - q).square().mean().item()
        return momentum, weights, coder

    return run_ranks(1, rank)[0]


def miss_in_training(beta: float, density: float) -> float:
    spec = f"momentum_delta:predictor=estk,density={density}"
    run = Run("cnn", spec, 0.3, beta, seed=0, steps=TASKS["cnn"].steps // 2)

    def rank(transport: Transport) -> float:
        model, optimizer = prepare(run)
        coder = Watched(spec, transport, optimizer, model)
        fit(run, transport.rank, model, optimizer, coder.step)
        return coder.miss

    return run_ranks(RANKS, rank)[0]


def measure(beta: float, density: float) -> dict[str, float]:
    unfed, linear, fed, estk = (
        on_stream(f"density={density},predictor={predictor}", beta)
        for predictor in ("none,error_feedback=false", "linear", "none", "estk")
    )
    return {
        "stream: `linear`, momentum error": linear[0] / unfed[0],
        "stream: `estk`, weight error": estk[1] / fed[1],
        "stream: `estk`, prediction error": estk[2].miss,
        "CNN: `estk`, prediction error": miss_in_training(beta, density),
    }


def draw(found: list[tuple[float, float, dict[str, float]]]) -> dict[str, str]:
    rows = [[*map(str, case), *(f"{x:.2f}" for x in errors.values())] for *case, errors in found]
    return {"errors": markdown(["β", "density", *found[0][2]], rows)}


def main() -> None:
    args = records.parser("benchmarks.predictors", __doc__).parse_args()
    torch.set_num_threads(1)
    cases = (0.99, 0.1), (0.99, 0.01), (0.99, 0.001), (0.9, 0.01)
    found = [(*case, measure(*case)) for case in cases]
    print(*draw(records.save(args.records, "predictors", found)).values())


if __name__ == "__main__":
    main()
