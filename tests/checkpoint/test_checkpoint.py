"""Saved state keeps opening, and wrong state is refused before anything changes.

`python -m tests.checkpoint.test_checkpoint` writes the fixtures that are missing. Never rewrite
one that is committed: it stands for the files that users hold.
"""

import copy
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad import ConfigError
from slimgrad.checkpoint import consolidation, files
from slimgrad.checkpoint.format import FORMAT
from slimgrad.methods.registry import METHODS
from tests.engines import OverTransport
from tests.models import Stream, assert_same, flat, optimizer_for, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHAPES = [(7, 9), (), (11,)]


def start(spec, transport, shapes=SHAPES):
    model = Stream(shapes)
    return model, OverTransport(transport).wrap(spec, model, optimizer_for(spec, model))


def carry_on(model, wrapped, gradients):
    for step in gradients:
        wrapped.optimizer.zero_grad()
        model.backward(step)
        wrapped.step()
    return flat(model.parameters())


def assert_holds(loaded, saved):
    if saved["format"] == 1:
        stats = saved["stats"] | {"bytes_inside_node": 0}
        saved = saved | {"node_size": 1, "ranges": {}, "stats": stats}
    saved = {"summaries": {}} | saved | {"format": FORMAT}
    assert_same(loaded | {"spec": ""}, saved | {"spec": ""})


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_format_opens_whole_and_trains_on(version):
    for ranks in torch.load(FIXTURES / f"format{version}.pt", weights_only=True):

        def resume(transport, ranks=ranks):
            saved = ranks[transport.rank]
            model, wrapped = start(saved["state"]["spec"], transport)
            model.load_state_dict(saved["model"])
            wrapped.optimizer.load_state_dict(saved["optimizer"])
            wrapped.load_state_dict(saved["state"])
            assert_holds(wrapped.state_dict(), saved["state"])
            torch.testing.assert_close(
                carry_on(model, wrapped, saved["gradients"]), saved["result"]
            )

        run_ranks(len(ranks), resume)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_gathered_file_opens(ranks):
    def resume(path, transport):
        saved = torch.load(path, weights_only=True)["by_rank"]
        spec = saved[0]["state"]["spec"]
        if ranks % saved[0]["state"].get("node_size", 1):
            spec = spec.replace("node_size=2", "node_size=1")
        model, wrapped = start(spec, transport)
        wrapped.load(path)
        if ranks == len(saved):
            own = saved[transport.rank]
            assert_holds(wrapped.state_dict(), own["state"])
            if own["optimizer"]:
                assert_same(wrapped.optimizer.state_dict(), own["optimizer"])
        train(wrapped, model, transport.rank, [5])
        assert wrapped.stats()["steps"] == 6

    paths = sorted(FIXTURES.glob("gathered_format*/*.pt"))
    assert {path.stem.split("-")[0] for path in paths} == set(METHODS) - {"auto"}
    for path in paths:
        run_ranks(ranks, partial(resume, path))


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full(content, file):
        file.write(b"half")
        raise RuntimeError("no space left")

    files.write(path := tmp_path / "state.pt", {"old": 1})
    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(OSError, match=r"cannot write .*state\.pt: no space left"):
        files.write(path, {"new": 2})
    assert (list(tmp_path.iterdir()), torch.load(path)) == ([path], {"old": 1})


def damage(path, value):
    def apply(state):
        *parents, last = path
        target = state
        for key in parents:
            target = target[key]
        target[last] = value
        return state

    return apply


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"state": {}, "param_groups": []}, "not slimgrad's state"),
        (lambda state: None, "not slimgrad's state"),
        (damage(["format"], FORMAT + 1), "Upgrade slimgrad"),
        (damage(["method"], "threshold"), "method 'threshold', but this run uses 'topk'"),
        (lambda state: state | {"rank": 1 - state["rank"]}, "must load the state that it saved"),
        (damage(["state", "residual", "p2"], torch.ones(11) / 0), "damaged.*values"),
        (damage(["ranks"], 3), "of 3, but this is rank . of 2"),
        (damage(["shapes", "p9"], [3]), r"'p9' is \[3\] in the state and missing here"),
        (damage(["state", "carry"], {}), "holds carry"),
        (damage(["state", "residual", "p2"], torch.zeros(12)), "damaged.*residual of 'p2'"),
        (damage(["state", "residual", "p2"], "text"), "damaged"),
        (damage(["served_state", "server_residual"], {"p2": {9: torch.zeros(3)}}), "damaged"),
        (damage(["summaries", "rows"], torch.ones(3) / 0), "damaged.*a summary"),
        (damage(["stats", "steps"], -1), "damaged"),
        (damage(["node_size"], 3), "damaged.*nodes do not divide"),
        (damage(["ranges", "p2"], [5, 12]), "damaged.*shard of 'p2' lies outside"),
        (damage(["ranges", "p2"], [0, 5]), "damaged.*residual of 'p2'"),
        (damage(["stats"], torch.ones(3)), "damaged"),
        (lambda state: {key: state[key] for key in state if key != "scalars"}, "damaged"),
    ],
)
def test_wrong_state_is_refused_and_changes_nothing(change, message):
    def rank(transport):
        model, wrapped = start("topk:two_way=true", transport)
        train(wrapped, model, transport.rank, [0])
        old = wrapped.state_dict()
        train(wrapped, model, transport.rank, [1])
        before = wrapped.state_dict()
        with pytest.raises(ConfigError, match=message):
            wrapped.load_state_dict(change(old))
        assert_same(wrapped.state_dict(), before)

    run_ranks(2, rank)


def test_state_loaded_on_one_rank_only_is_an_error_on_all():
    def rank(transport):
        model, wrapped = start("topk", transport)
        train(wrapped, model, transport.rank, range(3))
        state = wrapped.state_dict()
        model, wrapped = start("topk", transport)
        if transport.rank == 0:
            wrapped.load_state_dict(state)
        with pytest.raises(ConfigError, match="rank 0 has step 3, but rank 1 has step 0"):
            train(wrapped, model, transport.rank, [3])

    run_ranks(2, rank)


def test_state_cannot_be_saved_in_the_middle_of_a_step():
    def rank(transport):
        _, wrapped = start("topk", transport)
        wrapped.synchronizer.step.submit("p1", torch.tensor(1.0))
        with pytest.raises(RuntimeError, match="gradients are in flight"):
            wrapped.state_dict()

    run_ranks(1, rank)


def write_fixture():
    def record(spec, transport):
        model, wrapped = start(spec, transport)
        train(wrapped, model, transport.rank, range(5))
        name = "-".join(
            [spec.split(":")[0], *re.findall("two_way|estk|linear|lead|node|blocks", spec)]
        )
        path = FIXTURES / f"gathered_format{consolidation.FORMAT}/{name}.pt"
        wrapped.save(path.with_suffix(".new"))
        if transport.rank == 0:
            new = path.with_suffix(".new")
            new.unlink() if path.exists() else new.rename(path)
        saved = {"model": model, "optimizer": wrapped.optimizer, "state": wrapped}
        saved = {key: copy.deepcopy(owner.state_dict()) for key, owner in saved.items()}
        saved["gradients"] = [model.gradients(transport.rank, step) for step in (5, 6)]
        return saved | {"result": carry_on(model, wrapped, saved["gradients"])}

    specs = ["none", "fp16", "topk:density=0.1", "topk:density=0.1,two_way=true"]
    specs += ["threshold:density=0.1", "liec:codec=sign,period=7"]
    specs += [
        "drift:density=0.1",
        "drift:lead=0,density=0.1",
        "local_steps:density=0.1",
        "cser:density=0.1,period=3",
        "signsgd",
        "co3",
    ]
    specs += [f"momentum_delta:density=0.1,predictor={p}" for p in ("none", "linear", "estk")]
    specs += ["adam_residual:ramp=4", "drift:lead=0,blocks=true,ramp=4"]
    specs += ["sgd_residual:ramp=4", "two_bit"]
    records = [run_ranks(2, partial(record, spec)) for spec in specs]
    over_nodes = "drift:lead=0,density=0.1,node_size=2", "liec:period=7,node_size=2"
    records += [run_ranks(4, partial(record, spec)) for spec in over_nodes]
    records += [run_ranks(3, partial(record, "adam_residual:two_way=true"))]
    if not (path := FIXTURES / f"format{FORMAT}.pt").exists():
        torch.save(records, path)


if __name__ == "__main__":
    write_fixture()
