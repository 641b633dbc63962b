"""--trial: it reports, ends all ranks, and leaves the disk as it was."""

import re
import sys
import textwrap

import pytest

from tests.launch import free_port, launcher
from tests.runners.running import HERE, succeed, train

pytestmark = pytest.mark.slow


def table(log):
    rows = re.findall(r"^(?:\[0\]<stdout>:)?(\S.*?)  +([\d.]+) +[\d.]+ s .* (\w+)$", log, re.M)
    return {name: (float(sent), source) for name, sent, source in rows}


@pytest.mark.parametrize(
    ("engine", "ranks", "flags", "tried"),
    [
        ("ddp", 3, [], "auto"),
        ("fsdp", 4, ["--compression", "auto:node_size=2"], "auto:node_size=2"),
        ("horovod", 3, ["--compression", "topk"], "topk"),
        ("deepspeed", 2, [], "fp16"),  # That of the script's configuration.
    ],
)
def test_a_trial_stops_before_the_save_of_its_last_step(engine, ranks, flags, tried, tmp_path):
    log = train(engine, [*flags, "--trial", "8"], tmp_path, "--save-every", "8", ranks=ranks)
    assert f"Trial of 8 steps on {ranks} ranks of 1 host" in log
    rows = table(log)
    assert [name for name, (_, source) in rows.items() if source == "measured"] == [tried]
    assert {"stock", "auto", "local_steps"} <= {name.split(":")[0] for name in rows}
    assert ("stock with hybrid sharding" in rows) == (engine == "fsdp")
    assert ("alignment" in log) == tried.startswith("auto")
    assert log.count("Recommended") == 1
    assert not re.search("Traceback|stopped early|each compressed step", log)
    assert not any(tmp_path.iterdir())


def test_a_rank_that_saves_alone_ends_the_trial_on_all(tmp_path):
    """The script has started its ranks itself."""
    script = [HERE / "script.py", "spawn", tmp_path, "--save-every", "6"]
    command = [sys.executable, "-m", "slimgrad", "--trial", "15", *script]
    log = succeed(command, MASTER_PORT=free_port())
    assert "stopped early, because the script was about to save" in log
    assert "Trial of 6 steps on 2 ranks" in log
    assert "Traceback" not in log
    assert not any(tmp_path.iterdir())


TRAINER = """
from transformers import Trainer, TrainingArguments
from tests.runners.frameworks import DATA, Model

settings = TrainingArguments("out", use_cpu=True, save_steps=6, save_total_limit=1)
Trainer(Model(), settings, train_dataset=[{"x": x} for x in DATA]).train()
"""


def test_trainer_neither_begins_a_checkpoint_nor_removes_one(tmp_path):
    (old := tmp_path / "out/checkpoint-2").mkdir(parents=True)
    (script := tmp_path / "train.py").write_text(TRAINER)
    log = succeed([*launcher("ddp", 2), "-m", "slimgrad", "--trial", "30", script], cwd=tmp_path)
    assert "Trial of 6 steps on 2 ranks" in log
    assert list((tmp_path / "out").iterdir()) == [old]


ALONE = """
import os, pickle, shutil, torch
from torch.utils.data import DataLoader
class Caching:
    __len__ = lambda _: 1
    __getitem__ = lambda *_: torch.save(1, "data.pt") or 0
model = torch.nn.Linear(10, 10)
torch.save(torch.ones(1), "data.pt")
optimizer = torch.optim.AdamW(model.parameters())
try:
    for step in range(1, 10):
        for _ in range(2):
            model(torch.ones(10)).sum().backward()
        optimizer.step()
        pickle.dumps(model.weight)
        with open("log", "w") as file:
            print(step, file=file)
        if step == {}:
{}
finally:
    {}
"""
SAVE = "torch.save(model.state_dict(), 'last.pt')"


@pytest.mark.parametrize(
    ("step", "action", "last", "status", "message"),
    [
        (0, "pass", SAVE, 0, "Trial of 8 steps on 1 rank"),
        (6, "pickle.dump(model, open('last.pt', 'wb'))", "pass", 0, "replace or remove"),
        (6, "os.rename('last.pt', 'older.pt')", "pass", 0, "last.pt"),
        (6, "open('old/mark', 'w'); shutil.rmtree('old')", "pass", 0, "replace or remove"),
        (6, "os.system('rm last.pt')", "pass", 0, "about to run rm or mv"),
        (6, "os.mkdir('new'); torch.save(1, open('new/a.pt', 'wb'))", "pass", 0, "about to save"),
        (6, "raise MemoryError('too big')", SAVE, 1, "MemoryError: too big"),
        (6, "raise SystemExit('loss is NaN')", "pass", 1, "loss is NaN"),
        (2, "[*DataLoader(Caching(), num_workers=1)]", "pass", 0, "Trial of 8 steps"),
        (6, "break", "pass", 0, "because the script ended"),
        (2, "os.remove('last.pt')", "pass", 1, "needs 5 steps, and stopped after 2"),
    ],
)
def test_an_earlier_checkpoint_stays_whole(step, action, last, status, message, tmp_path):
    (tmp_path / "old").mkdir()
    for name in "last.pt", "old/weights.pt":
        (tmp_path / name).write_text("precious")
    (tmp_path / "train.py").write_text(ALONE.format(step, textwrap.indent(action, " " * 12), last))
    command = [sys.executable, "-m", "slimgrad", "--trial", "8", "train.py"]
    log = succeed(command, status, cwd=tmp_path)
    assert message in log
    assert ("--parameters 110 " in log) == (status == 0)
    assert "warning" not in log
    assert {(tmp_path / name).read_text() for name in ("last.pt", "old/weights.pt")} == {"precious"}
    assert {x.name for x in tmp_path.iterdir()} == {"last.pt", "old", "train.py", "data.pt", "log"}


def test_a_save_before_the_first_step_truncates_nothing(tmp_path):
    (tmp_path / "last.pt").write_text("precious")
    script = "import torch; torch.optim.SGD([torch.ones(1)]); torch.save(1, open('last.pt', 'wb'))"
    (tmp_path / "train.py").write_text(script)
    log = succeed([sys.executable, "-m", "slimgrad", "--trial", "8", "train.py"], 1, cwd=tmp_path)
    assert "stopped after 0 because the script was about to replace" in log
    assert (tmp_path / "last.pt").read_text() == "precious"
