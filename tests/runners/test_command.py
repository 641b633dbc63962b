"""The runners' command line, and what the runner for DDP and FSDP2 tells a script."""

import sys
import textwrap
from unittest import mock

import pytest

from slimgrad import parse_spec
from slimgrad.runners import command
from slimgrad.runners.torchrun import RUNNER
from tests.launch import free_port, launcher
from tests.runners.running import HERE, saving, succeed

SCRIPT = str(HERE / "script.py")


def parse(*arguments):
    with (
        mock.patch.object(sys, "argv", ["runner", *arguments]),
        mock.patch.object(command, "run_script") as run_script,
        mock.patch.object(command.logs, "show"),
        mock.patch.object(command.restarts, "switch_on"),
        mock.patch.object(command.loggers, "switch_on"),
    ):
        command.run(RUNNER._replace(switch_on=(switch_on := mock.Mock())))
    return switch_on.call_args.args[0], run_script.call_args.args


def test_flags_come_before_the_script_and_can_be_written_again(tmp_path):
    own = ["--compression", "x", "-h", "--", "two"]
    given = ["--compression", "Top-K:exclude=a,b", "--dropit", "auto", "--state", str(tmp_path)]
    flags, run = parse("--local-rank=1", *given, SCRIPT, *own)
    assert run == (SCRIPT, ["--local-rank=1", *own])
    assert flags.compression == parse_spec("topk:exclude=a,b")
    assert parse(*flags.as_arguments(), SCRIPT)[0] == flags


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SCRIPT], "give --compression SPEC"),
        (["--compression", "topk:densty=1", SCRIPT], "did you mean 'density'?"),
        (["--compression", "auto"], "the script is missing"),
        (["--compression", "auto", "-m", "tests.absent.train"], "no module 'tests.absent.train'"),
        (["--compression", "auto", "--compression", "topk", SCRIPT], "given twice"),
        (["--compression", "auto", "--state", SCRIPT], "give a folder"),
        (["--compression", "auto", "--state", f"{SCRIPT}/state", SCRIPT], "can write to"),
        (["--compression", "auto", "--state-keep", "4", SCRIPT], "no effect without --state"),
        (["--trial", "3", SCRIPT], "at least 5 steps"),
        (["--trial", SCRIPT], "at least 5 steps"),
        (["--state", "state", "--state-keep", "1", SCRIPT], "at least 2"),
    ],
)
def test_a_bad_command_names_the_fix(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(*arguments)
    assert message in capsys.readouterr().err


def test_a_trial_tries_auto_and_keeps_no_state(tmp_path):
    with mock.patch.object(command, "Trial"):
        flags, _ = parse("--trial", "30", "--state", str(tmp_path / "state"), SCRIPT)
        assert (flags.compression, flags.state, flags.trial) == (parse_spec("auto"), None, 30)
        assert parse(*flags.as_arguments(), SCRIPT)[0] == flags
    assert not any(tmp_path.iterdir())


def test_a_module_runs_as_under_python_once_the_flags_are_on(tmp_path, monkeypatch, capsys):
    (package := tmp_path / "a_trainer").mkdir()
    (package / "__init__.py").write_text("print('imported')\nNAME = 'it'")
    text = "import sys\nfrom . import NAME\nprint(NAME, __name__, sys.argv[1:], __spec__.name)"
    (package / "__main__.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--dropit", "auto", "-m", "a_trainer", "-m", "x"])
    monkeypatch.setattr(command, "start", lambda *_: print("on"))
    with mock.patch.dict(sys.modules):
        command.run(RUNNER)
    lines = capsys.readouterr().out.splitlines()
    assert lines == ["on", "imported", "it __main__ ['-m', 'x'] a_trainer.__main__"]


def test_ranks_that_the_script_spawns_are_compressed(tmp_path):
    runner = [sys.executable, "-m", "slimgrad", "--compression", "auto:ramp=0"]
    log = succeed([*runner, SCRIPT, "spawn", tmp_path], MASTER_PORT=free_port())
    assert saving(log) > 10  # Second moments and summaries weigh on so small a model.
    assert "warning" not in log


HABITS = """
import slimgrad, pytest, torch, torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo")
torch.manual_seed(0)

def train(front, optimizer, steps=3):
    for _ in range(steps):
        front(torch.randn(4, 100) + dist.get_rank()).square().mean().backward()
        optimizer.step()
        model.zero_grad()
    first = model.weight.detach().clone()
    dist.broadcast(first, 0)
    assert torch.equal(first, model.weight)

model = torch.nn.Linear(100, 30)
with pytest.raises(slimgrad.ConfigError, match="a communication hook of its own"):
    DDP(model).register_comm_hook(None, fp16_compress_hook)

front = DDP(model)
front(torch.randn(4, 100)).sum().backward()  # A dry run, before there is an optimizer.
optimizer = torch.optim.AdamW(model.parameters())
train(torch.compile(front, backend="eager"), optimizer)
train(front := DDP(model), optimizer, 4)  # As trainers do for a second run.
hook = slimgrad.register_ddp_hook(front := DDP(model), optimizer, "fp16")
train(front, optimizer, 5)
assert hook.state_dict()["method"] == "adam_residual"
"""


def test_a_script_may_wrap_again_compile_and_bring_a_hook(tmp_path):
    (script := tmp_path / "train.py").write_text(HABITS)
    log = succeed([*launcher("ddp", 2), "-m", "slimgrad", "--compression", "auto", script])
    assert [f"{steps} steps sent" in log for steps in (3, 4, 5)] == [True] * 3
    assert log.count("overrides the script's fp16") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "made no DistributedDataParallel model"),
        (
            """
            import time, torch, torch.distributed as dist
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            model(torch.ones(2)).sum().backward()
            time.sleep(0.2)  # Gloo's threads may abort a stock script that ends at once.
            """,
            "no torch optimizer held",
        ),
    ],
    ids=["no_model", "no_optimizer"],
)
def test_a_script_in_which_nothing_was_compressed_is_told_so(text, message, tmp_path):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(text))
    assert message in succeed([sys.executable, "-m", "slimgrad", "--compression", "auto", script])
