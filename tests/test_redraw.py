"""The docs' figures are those that the published raw results give."""

import json
import math
import re
import sys
from collections import Counter

import pytest
from tqdm import tqdm

from benchmarks import records, redraw
from benchmarks.convergence.studies import Study
from benchmarks.convergence.sweep import Sweep
from benchmarks.harness import markdown
from benchmarks.journal import Journal
from slimgrad import parse_spec
from tests import launch

DOCS = launch.ROOT / "docs"


def test_the_docs_are_redrawn_from_their_text_and_the_raw_results(tmp_path):
    pages = {page.relative_to(DOCS): page.read_text("utf-8") for page in DOCS.rglob("*.md")}
    for name, text in pages.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(re.sub(r"(-->\n)(\|.*\n)+", r"\1", text), "utf-8")
    (tmp_path / "figures").mkdir()
    command = [sys.executable, "-m", "benchmarks.redraw", "--docs", tmp_path]
    status, log = launch.run(command, HF_HUB_OFFLINE="1", FASHION_MNIST=str(tmp_path / "none"))
    assert status == 0, log
    for name, text in pages.items():
        assert (tmp_path / name).read_text("utf-8") == text, "run python -m benchmarks.redraw"
    drawn, shown = ({x.name for x in (docs / "figures").iterdir()} for docs in (tmp_path, DOCS))
    assert drawn == shown


def test_a_table_replaces_the_marked_one_and_shows_no_target(tmp_path):
    page, other = tmp_path / "page.md", "\nText.\n\n| by hand |\n|---|\n"
    page.write_text(f"<!-- table: a -->\n\n| old |\n|---|\n| 1 |\n{other}")
    redraw.fill(tmp_path, {"a": markdown(["", "target", "x"], [["y", "2", ""]])})
    assert page.read_text() == f"<!-- table: a -->\n|  | x |\n| --- | --- |\n| y |  |\n{other}"


@pytest.mark.parametrize("places", ["a", "abc", "abb"])
def test_tables_and_places_that_do_not_pair_change_no_page(places, tmp_path):
    (page := tmp_path / "page.md").write_text(
        text := "".join(f"<!-- table: {x} -->\n" for x in places)
    )
    with pytest.raises(SystemExit, match=r": [bc]$"):
        redraw.fill(tmp_path, dict.fromkeys("ab", markdown(["x"], [])))
    assert page.read_text() == text


def test_a_record_keeps_its_results_and_names_the_machine(tmp_path, monkeypatch):
    parser = records.parser("benchmarks.any", "")
    assert parser.parse_args([]).records != records.PUBLISHED
    assert parser.parse_args(["--publish"]).records == records.PUBLISHED
    monkeypatch.setattr(records, "PUBLISHED", tmp_path / "new")
    records.save(tmp_path / "new", "a.b", {"x": [0.1]})
    assert records.load("a.b") == {"x": [0.1]}
    assert "torch 2." in json.loads((tmp_path / "new/a.b.json").read_text())["machine"]


def test_measuring_some_rows_again_keeps_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "PUBLISHED", tmp_path)
    with pytest.raises(SystemExit, match=r"benchmarks\.a --part b --publish"):
        records.load("a.b")
    records.save(tmp_path, "a.b", {"DDP": {"fp32": [1, 2], "bf16": [3]}, "FSDP2": 4})
    records.save(tmp_path, "a.b", {"DDP": {"fp32": [5]}}, partial=True)
    assert records.load("a.b") == {"DDP": {"fp32": [5], "bf16": [3]}, "FSDP2": 4}
    records.save(tmp_path, "a.b", {"DDP": 6})
    assert records.load("a.b") == {"DDP": 6}


def test_a_journal_keeps_a_last_record_whose_line_has_no_end(tmp_path):
    (path := tmp_path / "runs.jsonl").write_text('[["ab"], {"x": 1}]')
    Journal(path, Counter).complete([("ab",), ("c",), ("d",)], tqdm(disable=True))
    assert Journal(path).results == {("ab",): {"x": 1}, ("c",): {"c": 1}, ("d",): {"d": 1}}


def test_a_recorded_run_outlives_a_new_key_but_not_a_new_default(tmp_path):
    def sweep(recorded):
        run = ["gpt", recorded, 0.1, 0.5, 0, 5, 4]
        (path := tmp_path / "runs.jsonl").write_text(json.dumps([run, {"tune": 1.0}]) + "\n")
        return Sweep(Journal(path), 5).run([Study("gpt", "", [(0.1, 0.5)], ["topk"], seeds=1)])

    in_full = str(parse_spec("topk"))
    assert [*sweep(in_full.rpartition(",")[0])[0]["topk"].values()] == [{"tune": 1.0}]
    with pytest.raises(SystemExit, match="lacks"):
        sweep(in_full.replace("density=0.01", "density=0.02"))
    with pytest.raises(SystemExit, match="lacks"):
        sweep("topk:gone=1")


@pytest.mark.parametrize(("task", "scores"), [("cnn", (89, 10, 88)), ("gpt", (1.0, math.nan, 2.0))])
def test_a_setting_that_diverges_on_another_seed_gives_way(task, scores, tmp_path):
    best, diverged, steady = scores
    runs = {(0.2, 0): best, (0.2, 1): diverged, (0.1, 0): steady, (0.1, 1): steady}
    journal = Journal(tmp_path / "runs.jsonl")
    for (rate, seed), score in runs.items():
        journal.results[task, "alone", rate, 0.5, seed, 5, 1] = {"tune": score}
    study = Study(task, "", [(0.2, 0.5), (0.1, 0.5)], ["alone"], seeds=2)
    assert [run.rate for run in Sweep(journal, 5).run([study])[0]["alone"]] == [0.1, 0.1]
