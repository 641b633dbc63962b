"""DropIT's benchmarks turn their raw results into the right cells. Nothing here is timed."""

import sys

import pytest
import torch

from benchmarks.dropit import accuracy, cost, overhead
from benchmarks.journal import Journal
from tests.dropit.equations import loss_and_gradients


def test_costs_are_relative_to_stock_and_an_untimed_model_has_no_time():
    others = cost.GROUPS["eager"][1:]
    memory = {"peak stock": 8e6, "saved stock": 6e6}
    memory |= {f"{kind} {name}": 2e6 for kind in ("peak", "saved") for name in others}
    memory |= {f"time {name}": None for name in cost.GROUPS["eager"]}
    times = {"time stock": 2.0} | {f"time {name}": 1.25 for name in others}
    tables = cost.tables("eager", {"timed": memory | times, "untimed": memory})
    assert tables["peak"].endswith("| untimed | 8 MB | 4.0x | 4.0x | 4.0x | 4.0x |\n")
    assert tables["saved"].endswith("| untimed | 6 MB | 3.0x | 3.0x | 3.0x | 3.0x |\n")
    assert tables["time"].endswith("| timed | 2.00 s | +25% | +25% | +25% | +25% |\n")
    assert "time" not in cost.tables("eager", {"untimed": memory})
    with pytest.raises(SystemExit, match="--group compiled"):
        cost.draw({"eager": {"untimed": memory}})


@pytest.mark.parametrize("name", ["Llama", "GPT-2", "T5"])
def test_the_chunked_loss_is_the_models_own(name):
    model, batch = cost.MODELS[name](small=True)
    stock, chunked = (cost.variant(each, model.eval()) for each in ("stock", "chunked loss"))
    torch.testing.assert_close(*(loss_and_gradients(m, batch) for m in (chunked, stock)))


def test_accuracy_shows_only_the_runs_asked_for(tmp_path):
    journal, runs = Journal(tmp_path / "none"), accuracy.runs_of(["CNN"] * 2, ["auto"] * 2, seeds=2)
    journal.results = {run: {"score": score} for run, score in zip(runs, (80, 82), strict=True)}
    journal.results |= {("CNN", "auto", *other): {"score": 10} for other in [(2, 1.0), (0, 0.1)]}
    assert accuracy.table(journal, runs).endswith("| auto | 81.00 ± 1.41 |\n")


@pytest.mark.parametrize(
    ("module", "flags", "complaint"),
    [
        (accuracy, "--seeds 1", "2 seeds or more"),
        (accuracy, "--seeds 0", "2 seeds or more"),
        (accuracy, "--length nan", "a length above 0"),
        (accuracy, "--length 0", "a length above 0"),
        (accuracy, "--setting auto,bitz=3", "bitz"),
        (cost, "--rounds -1", "0 or more"),
        (cost, "--model ViT --dtype Trainer", "the cases are"),
        (overhead, "--rounds 0", "1 or more"),
    ],
)
def test_bad_flags_stop_before_any_run(module, flags, complaint, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dropit", *flags.split()])
    with pytest.raises(SystemExit):
        module.main()
    assert complaint in capsys.readouterr().err
