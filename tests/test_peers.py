"""The benchmarks' peers follow their papers, and every entrant of the contest is tuned alike."""

import re
import sys

import pytest
import scipy.fft
import torch

from benchmarks import peers
from benchmarks.contest import __main__ as contest_command
from benchmarks.contest import larger
from benchmarks.contest.entrants import DENSE, ENTRANTS, ONE_RANK, Knob
from benchmarks.contest.published import BUDGET, JOURNAL, SEEDS, STEPS
from benchmarks.contest.race import lineup, racers, seconds_for, steps_to
from benchmarks.contest.search import search
from benchmarks.contest.standings import Contest
from benchmarks.contest.timing import IN_RAMP, period_of
from benchmarks.convergence import training
from benchmarks.in_process import run_ranks
from benchmarks.journal import Journal
from benchmarks.peers import chunks
from slimgrad.methods.blockwise import RAMP
from tests import launch
from tests.models import Stream, flat, seeded, sgd, train

SHAPES = [(128, 64), (70,), (6, 5, 2)]
RANKS, RATE = 3, 0.05


def trained(text, steps):
    def rank(transport):
        model = Stream(SHAPES)
        peer = peers.build(text, transport, sgd(model, lr=RATE, momentum=0, weight_decay=0))
        train(peer, model, transport.rank, range(steps))
        return [p.detach() for p in model.parameters()], peer

    results = run_ranks(RANKS, rank)
    assert all(flat(weights).equal(flat(results[0][0])) for weights, _ in results)
    return results[0]


def gradients(place, step):
    return torch.stack([Stream(SHAPES).gradients(rank, step)[place] for rank in range(RANKS)])


def blocks(x):
    """Give the chunks of `SHAPES`, as views."""
    return {2: lambda: x.split(64), 1: lambda: x[None].split(35, 1), 3: lambda: [x.view(6, 10)]}[
        x.dim()
    ]()


def largest(x, count):
    kept = x.clone()
    for block in blocks(kept):
        cutoff = block.abs().flatten().topk(min(count, block.numel())).values[-1]
        block *= block.abs() >= cutoff
    return kept


def in_two_bits(x):
    sizes = x[x != 0].abs()
    cut = sizes.mean()
    for _ in range(3):
        low, high, used = sizes[sizes <= cut].mean(), sizes[sizes > cut].mean(), cut
        cut = (low + high) / 2
    return x.sign() * torch.where(x.abs() > used, high, low).bfloat16()


def over_senders(q):
    return q.sum(0) / (q != 0).sum(0).clamp(min=1)


def test_sparseloco_equals_its_equations():
    weights, peer = trained("SparseLoCo:period=2,saving=100,outer_rate=0.8,decay=0.9", 6)
    for place, w in enumerate(Stream(SHAPES).parameters()):
        e = torch.zeros(RANKS, *w.shape)
        for step in (0, 2, 4):
            e = 0.9 * e + RATE * (gradients(place, step) + gradients(place, step + 1))
            q = torch.stack([in_two_bits(largest(own, peer.count)) for own in e])
            e, w = e - q, w - 0.8 * over_senders(q)
        torch.testing.assert_close(weights[place], w.detach())


def test_demo_equals_its_equations():
    def transformed(x, transform):
        x = x.clone()
        for block in blocks(x):
            block.copy_(torch.from_numpy(transform(block.numpy(), norm="ortho")))
        return x

    weights, peer = trained("DeMo:saving=50,decay=0.9", 4)
    for place, w in enumerate(Stream(SHAPES).parameters()):
        m = torch.zeros(RANKS, *w.shape)
        for step in range(4):
            m = 0.9 * m + RATE * gradients(place, step)
            q = torch.stack([largest(transformed(own, scipy.fft.dctn), peer.count) for own in m])
            q = q.bfloat16().float()
            m = m - torch.stack([transformed(own, scipy.fft.idctn) for own in q])
            w = w - RATE * transformed(over_senders(q), scipy.fft.idctn).sign()
        torch.testing.assert_close(weights[place], w.detach())


@pytest.mark.parametrize(("bits", "error"), [(32, 1e-6), (4, 0.15)])
def test_diloco_equals_its_equations(bits, error):
    weights, _ = trained(f"DiLoCo:period=2,bits={bits}", 6)
    for place, start in enumerate(Stream(SHAPES).parameters()):
        w, m = start.detach(), 0
        for step in (0, 2, 4):
            moved = RATE * (gradients(place, step) + gradients(place, step + 1)).mean(0)
            m = 0.9 * m + moved
            w = w - 0.7 * (moved + 0.9 * m)
        assert (weights[place] - w).norm() < error * (start - w).norm()


@pytest.mark.parametrize("size", [1, 3, 4, 63])
def test_a_chunk_loses_only_what_it_sends(size):
    def rank(transport):
        x = torch.randn(size, generator=seeded(size))
        sender = chunks.Chunks([x], size // 2 + 1, 2)
        left = sender.held.parts[0].copy_(chunks.chunked(x))
        (mean,) = sender.share_largest(transport).parts
        assert mean.count_nonzero() == size // 2 + 1
        torch.testing.assert_close(left + mean, chunks.chunked(x))

    run_ranks(2, rank)


@pytest.mark.parametrize("name", ENTRANTS)
def test_no_peer_gets_fewer_bytes_than_its_class_and_slimgrad_no_more(name):
    contest = Contest(Journal(JOURNAL).results, STEPS, training.RANKS, BUDGET, SEEDS)
    run = contest.finals(entrant := ENTRANTS[name])[0]
    is_peer, steps = peers.is_peer(run.spec), 1 if "DeMo" in name else 60
    period = period_of(run)
    # Whole periods. Ours count after the ramp, and share the rows' moments in every third.
    steps += -steps % period if is_peer else RAMP + -steps % (3 * period)
    for result in contest.results[run], training.train(run._replace(steps=steps))[1]:
        stats = result if is_peer else result["later"]
        saving = stats["dense_bytes"] / stats["bytes_sent"] / entrant.saving
        assert 0.7 < saving <= 1 if is_peer else 0.99 < saving < 1.1


def test_the_search_ends_at_a_best_with_worse_neighbours_or_at_its_budget():
    knobs = {"a": Knob(2, tuple(range(9))), "b": Knob(1, (0, 1, 2))}

    def loss(setting):
        return float("nan") if setting["b"] == 2 else (setting["a"] - 5) ** 2 + setting["b"]

    assert search(knobs, loss, 20) == ({"a": 5, "b": 0}, 9, None)
    assert search(knobs, loss, 3) == ({"a": 4, "b": 1}, 3, {"a": 5, "b": 1})
    assert search(knobs, lambda _: None, 3) == ({"a": 2, "b": 1}, 0, {"a": 2, "b": 1})


@pytest.mark.slow
def test_the_contest_trains_and_then_redraws_its_tables(tmp_path):
    command = [sys.executable, "-m", "benchmarks.contest", "--journal", tmp_path / "runs.jsonl"]
    command += ["--steps=1", "--budget=1", "--seeds=1", "--workers=1", "--only=DeMo at 100x"]
    command += ["--out", tmp_path, "--times", tmp_path / "times.json"]
    command += ["--table=tuned", "--table=race"]
    status, log = launch.run([*command, "--train"])
    assert status == 0, log
    status, again = launch.run(command)
    assert status == 0, again
    rows = [[line for line in text.splitlines() if line.startswith("| ")] for text in (log, again)]
    assert rows[0] == rows[1]
    assert sum(row.startswith("| DeMo at 100x | 9") for row in rows[0]) == 1
    assert "has no step of dense; fp16; DeMo at 100x. --time measures them." in again


@pytest.mark.parametrize(("goal", "steps"), [(5, 10), (3, 15), (2, 20), (1.5, 37.5), (0.9, None)])
def test_a_racer_arrives_where_its_curve_first_meets_the_goal(goal, steps):
    assert steps_to(goal, [(10, 4.0), (20, 2.0), (30, 3.0), (40, 1.0)]) == steps


def test_each_entrant_races_on_the_shortest_schedule_that_reaches_the_goal():
    losses = {"auto": 1.01, "DeMo at 100x": 1.5, "SparseLoCo at 1,000x": 1.0}
    contest = Contest({}, 20, training.RANKS, budget=1, seeds=2)
    for entrant, loss in [(DENSE, 1), *((ENTRANTS[name], x) for name, x in losses.items())]:
        for _ in range(2):  # Its one run of tuning, and then its seeds.
            contest.results.update(
                {run: {"tune": loss, "test": loss} for run in contest.wanted(entrant)}
            )

    def wanted():
        return {
            name: [run.steps for run in runs] for name, runs in lineup(contest, ENTRANTS).items()
        }

    assert wanted() == {"dense": [20] * 2, "fp16": [20] * 2, "auto": [20] * 2, "DeMo at 100x": [28]}
    for loss, steps in (1.1, [40]), (1.0, [40] * 2), (1.0, [40] * 2):
        assert "DeMo at 100x" not in racers(contest, ENTRANTS)
        contest.results[lineup(contest, ENTRANTS)["DeMo at 100x"][-1]] = {"test": loss}
        assert wanted()["DeMo at 100x"] == steps
    assert racers(contest, ENTRANTS)["DeMo at 100x"].run.steps == 40


def test_the_steps_of_a_ramp_take_their_own_time():
    times = {"ours": [1.0, 2.0, 9.0], f"{IN_RAMP}ours": [5.0], "theirs": [3.0]}
    assert [seconds_for(steps, "ours", times) for steps in (10, 150)] == [50, 600]
    assert seconds_for(150, "theirs", times) == 450


def test_a_peer_that_has_sent_nothing_yet_has_a_row():
    contest, entrants = Contest({}, 1, training.RANKS, 1, 1), {"late": ENTRANTS["DiLoCo at 100x"]}
    for entrant in DENSE, ONE_RANK, *entrants.values():
        (run,) = contest.wanted(entrant)
        contest.results[run] = {"tune": 2, "test": 2, "bytes_sent": 0, "dense_bytes": 8}
    assert "| late |  | 2.000 |" in contest.table(entrants)


def test_the_larger_model_has_a_row_for_each_run_that_was_made():
    contest, runs = Contest({}, 20, training.RANKS, budget=1, seeds=1), larger.runs()
    assert sum(p.numel() for p in training.prepare(runs["drift at 100x"])[0].parameters()) > 5e6

    sizes = {"bytes_sent": 1, "dense_bytes": 100}
    for name, loss in {"dense": 1, "one rank alone": 2, "drift at 100x": 1.25}.items():
        contest.results[runs[name]] = {"test": loss} | sizes
    assert larger.table(contest, ENTRANTS).endswith(
        "| drift at 100x | 100x | 1.250 | 75% | 0.001 |\n"
    )
    assert list(larger.racers(contest, ENTRANTS)) == ["dense", "fp16", "drift at 100x"]


@pytest.mark.parametrize("flag", ["--journal", "--times"])
@pytest.mark.parametrize("content", [None, b"\xff\n", b"[1, 2]\n", b'{"a": 1}\n'])
def test_the_contest_names_a_file_that_it_cannot_read(flag, content, tmp_path, monkeypatch, capsys):
    path = tmp_path / "given"
    path.write_bytes(content) if content else path.mkdir()
    monkeypatch.setattr(sys, "argv", ["contest", "--train", flag, str(path)])
    with pytest.raises(SystemExit) as stopped:
        contest_command.main()
    assert re.search(f"{path} (is|has) no ", f"{stopped.value.code} {capsys.readouterr().err}")


def test_reading_a_journal_leaves_it_as_it_is(tmp_path):
    (path := tmp_path / "runs.jsonl").write_text(text := '[["a"], {}]\n\n[["b"], {')
    assert Journal(path, dict, 1).results == {("a",): {}}
    assert path.read_text() == text
