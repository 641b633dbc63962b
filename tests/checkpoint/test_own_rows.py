"""Two nodes of two ranks save each node's optimizer once, and resume exactly.

`python -m tests.checkpoint.test_own_rows` writes the fixture if it is missing. Never rewrite it.
"""

import copy
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from slimgrad import ConfigError
from slimgrad.checkpoint.resuming import fingerprint, resume
from slimgrad.checkpoint.state_folder import StateFolder
from tests.comm.strict import run_strictly
from tests.engines import start
from tests.models import Stream, adam, assert_same, flat, train

FIXTURE = Path(__file__).parents[1] / "fixtures/state3"
SHAPES = [(19, 23), (1,), (), (0, 3), (1, 2, 11), (7, 5, 3, 3)]
AUTO, ENTRY = "auto:node_size=2,ramp=0", "run-1-step-3"


def build(spec, optimizer, transport):
    model = Stream(SHAPES)
    model.p5.data = model.p5.data.to(memory_format=torch.channels_last)
    return start(spec, transport, optimizer, model)


def folder_of(root, transport):
    """Nodes share no disk."""
    return StateFolder(root / f"host{transport.rank // 2}/model-0", transport.rank, 4, keep=2)


def save(spec, optimizer, root, transport):
    """Save in both ways, with rank 0's model and optimizer, and return the weights 3 steps on."""
    model, wrapped = build(spec, optimizer, transport)
    train(wrapped, model, transport.rank, range(3))
    wrapped.save(root / "slimgrad.pt")
    (folder := folder_of(root, transport)).write(ENTRY, wrapped.entry())
    folder.mark(ENTRY, fingerprint(wrapped.synchronizer))
    if transport.rank == 0:
        torch.save([model.state_dict(), wrapped.optimizer.state_dict()], root / "script.pt")
    return carry_on(model, wrapped, transport)


def carry_on(model, wrapped, transport):
    train(wrapped, model, transport.rank, range(3, 6))
    return flat(model.parameters())


def restart(spec, optimizer, root, how, transport):
    model, wrapped = build(spec, optimizer, transport)
    weights, state = torch.load(root / "script.pt")
    model.load_state_dict(weights)
    if how == "load":  # Its file is enough.
        wrapped.load(root / "slimgrad.pt")
    else:
        wrapped.optimizer.load_state_dict(state)
        resume(wrapped.synchronizer, folder_of(root, transport))
    return model, wrapped


def resumed(spec, optimizer, root, how):
    return run_strictly(4, lambda t: carry_on(*restart(spec, optimizer, root, how, t), t))


def entries_in(value):
    if isinstance(value, dict):
        return sum(map(entries_in, value.values()))
    return value.numel() if torch.is_tensor(value) and value.dim() else 0


def of(kind, **options):
    return lambda model: kind(model.parameters(), lr=0.01, **options)


class Lamb(torch.optim.Optimizer):
    """Its step depends on the norm of a whole first moment."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            first = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
            first.lerp_(p.grad + p, 0.1)
            p -= 0.01 * first / first.norm()


@pytest.mark.parametrize(
    ("spec", "optimizer", "copies"),
    [
        (AUTO, adam, 2),
        (f"{AUTO},warmup_steps=5", adam, 2),  # Dense steps need every row.
        (AUTO, of(torch.optim.Adam, weight_decay=0.1, amsgrad=True), 2),
        (AUTO, of(torch.optim.RMSprop, weight_decay=0.1, momentum=0.5), 2),
        (AUTO, of(Lamb), 4),
        ("drift:lead=0,node_size=2", of(torch.optim.Adam, weight_decay=0.1), 4),
        ("liec:node_size=2", adam, 4),
    ],
)
def test_the_optimizer_is_saved_as_often_as_an_exact_resume_needs(
    spec, optimizer, copies, tmp_path
):
    unbroken = run_strictly(4, partial(save, spec, optimizer, tmp_path))
    for how in "load", "state":
        assert_same(*map(torch.stack, (resumed(spec, optimizer, tmp_path, how), unbroken)))
    once = entries_in(torch.load(tmp_path / "script.pt")[1]["state"])
    apart = [torch.load(path, weights_only=True) for path in tmp_path.rglob("rank-*")]
    for entries in apart, torch.load(tmp_path / "slimgrad.pt", weights_only=True)["by_rank"]:
        assert sum(entries_in(entry["optimizer"]["state"]) for entry in entries) == copies * once


def test_a_missing_file_costs_only_that_ranks_rows(tmp_path):
    def states():
        def rank(transport):
            _, wrapped = restart(AUTO, adam, tmp_path, "state", transport)
            return copy.deepcopy(wrapped.optimizer.state_dict()["state"][0])

        return run_strictly(4, rank)

    run_strictly(4, partial(save, AUTO, adam, tmp_path))
    whole, scripts = states(), torch.load(tmp_path / "script.pt")[1]["state"][0]
    next(tmp_path.rglob("rank-3-of-4.pt")).unlink()
    for rank, state in enumerate(states()):
        for key in "exp_avg", "exp_avg_sq":
            assert not torch.equal(whole[3][key][9:], scripts[key][9:])
            assert_same(state[key][:9], whole[rank][key][:9])
            assert_same(state[key][9:], (scripts if rank >= 2 else whole[rank])[key][9:])


def test_stock_training_goes_on_alike_after_a_restart(tmp_path):
    """`remove` averages the ranks' moments, in all rows."""

    def removed(model, wrapped, transport):
        carry_on(model, wrapped, transport)
        wrapped.remove()
        return flat(state["exp_avg"] for state in wrapped.optimizer.state.values())

    def unbroken(transport):
        model, wrapped = build(AUTO, adam, transport)
        train(wrapped, model, transport.rank, range(3))
        return removed(model, wrapped, transport)

    run_strictly(4, partial(save, AUTO, adam, tmp_path))
    again = run_strictly(4, lambda t: removed(*restart(AUTO, adam, tmp_path, "load", t), t))
    assert_same(again[0], run_strictly(4, unbroken)[0])


def test_parameters_in_another_order_are_refused_and_nothing_changes(tmp_path):
    def rank(transport):
        def backwards(model):
            return torch.optim.AdamW([*model.parameters()][::-1])

        _, wrapped = build(AUTO, backwards, transport)
        with pytest.raises(ConfigError, match="hold 'p0' in another place"):
            wrapped.load(tmp_path / "slimgrad.pt")
        assert not wrapped.optimizer.state
        assert not wrapped.restored

    run_strictly(4, partial(save, AUTO, adam, tmp_path))
    run_strictly(4, rank)


@pytest.mark.parametrize("how", ["load", "state"])
def test_the_fixture_trains_on(how, tmp_path):
    root = shutil.copytree(FIXTURE, tmp_path / "copy")
    for weights in resumed(AUTO, adam, root, how):
        torch.testing.assert_close(weights, torch.load(root / "result.pt"))


if __name__ == "__main__" and not FIXTURE.exists():
    torch.save(run_strictly(4, partial(save, AUTO, adam, FIXTURE))[0], FIXTURE / "result.pt")
