import re
import sys

import pytest

from slimgrad.plan import __main__ as command
from slimgrad.plan import arguments

USUAL = "--parameters 0.1M --step-time 1s --bandwidth 100kbit "
NODES = "--nodes 4 --node-size 2 "


@pytest.fixture
def plan(monkeypatch, capsys):
    def run(flags):
        monkeypatch.setattr(sys, "argv", ["plan", *(USUAL + flags).split()])
        monkeypatch.setattr(command.logs, "show", lambda: None)
        command.main()
        return capsys.readouterr().out

    return run


def rows(log):
    return {line.split()[0]: line.split()[1:] for line in log.split("\n\n")[0].splitlines()[2:]}


def refused(log):
    return set(re.findall(r"^  (\S+): \w", log, re.M))


def recommended(log):
    (line,) = re.findall(r"^Recommended: (.*)", log, re.M)
    return line


def test_the_command_prints_a_line_for_each_method(plan):
    log = plan("--ranks 4 --optimizer SGD")
    assert log.startswith("Predicted for 4 ranks at 0.1 Mbit/s")
    assert rows(log)["dense"][0] == "0.60"
    assert {"dense", "fp16", "auto", *command._SPECS} <= rows(log).keys()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("stage", [0, 2])
def test_pricing_the_usual_specs_warns_of_nothing(optimizer, stage, plan, caplog):
    assert "threshold" in rows(plan(f"--ranks 2 --stage {stage} --optimizer {optimizer}"))
    assert not caplog.text


def test_nodes_show_hybrid_sharding_and_the_memory_that_they_cost(plan):
    log = plan(NODES + "--parameters 1M --stage 3 --precision bf16 --spec auto")
    memory = {name: float(cells[6]) for name, cells in rows(log).items()}
    assert memory == {"dense": 2.0, "hybrid": 8.0, "auto": 8.5}
    assert "Activations and buffers are left out" in log
    assert "auto is adam_residual here" in log
    assert "10.5 MB a rank against 2.0 MB for dense" in log  # Of local steps, on so slow a link.


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--ranks 4", set()),
        ("--ranks 4 --stage 1", {"drift", "drift:lead=0", "cser", "liec", "topk:two_way=true"}),
        (NODES, {"drift", "cser"}),
        (NODES + "--stage 1", {"drift", "cser", "liec"}),
    ],
)
def test_what_cannot_run_is_left_out_with_its_reason(flags, names, plan):
    specs = "drift", "drift:lead=0", "cser", "liec", "topk:two_way=true"
    log = plan(flags + "".join(f" --spec {spec}" for spec in specs))
    assert refused(log) == names
    assert rows(log).keys() & set(specs) == set(specs) - names


def test_the_optimizer_and_the_models_size_can_rule_a_spec_out(plan):
    log = plan("--ranks 2 --spec momentum_delta --spec topk:bucket_size=1")
    assert refused(log) == {"momentum_delta", "topk:bucket_size=1"}


def test_what_the_price_leaves_out_is_said(plan):
    log = plan("--ranks 2 --spec threshold:threshold=2 --spec topk:exclude=bias")
    assert "give a density instead" in log
    assert "priced without its exclude" in log


def test_a_faster_spec_that_measured_badly_is_not_recommended(plan):
    log = plan(NODES + "--stage 2 --spec topk:density=0.001")
    assert "measured badly with Adam, however fast they are:\n  topk:density=0.001" in log
    assert recommended(log) == "local_steps:period=10,delay=3,node_size=2"


def test_sgd_is_not_sent_to_a_faster_spec_that_can_diverge(plan):
    flags = "--nodes 32 --optimizer sgd --stage 2 --spec topk:two_way=true --node-size "
    assert recommended(plan(flags + "2")) == "auto:node_size=2"
    assert recommended(plan(flags + "1")) == "auto"


def test_a_fast_link_stays_with_stock(plan):
    log = plan(NODES + "--step-time 100s --bandwidth 400Gbit --spec auto")
    assert recommended(log).startswith("stay with stock,")


def test_quantities_are_read_with_their_units():
    words = ["--parameters=1M", "--step-time", "2s", "--bandwidth", "100 Mbit/s"]
    jobs, setting, _, _ = arguments.parse([*words, "--ranks", "2", "4", "--no-overlap"])
    assert [(job.parameters, job.ranks) for job in jobs] == [(1e6, 2), (1e6, 4)]
    assert (setting.compute, setting.bandwidth, setting.overlap) == (2, 1e8, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 4 --bandwidth 100", "like 100Mbit"),
        ("--ranks 4 --bandwidth 100MB/s", "like 100Mbit"),
        ("--ranks 4 --parameters 0", "like 25M"),
        ("--ranks 1", "from 2 to"),
        ("--ranks 4 --threads 0", "at least 1"),
        ("--ranks 4 --threads 100000", "at most 1024"),
        ("--ranks 4 --parameters 1e999", "like 25M"),
        ("--ranks 4 --latency 1e999s", "like 50us"),
        ("--ranks 4 --spec topk:density=1e999", "at most 1"),
        ("--ranks 4 --spec tpok", "did you mean 'topk'"),
        ("--ranks 4 --stage 4", "choose from"),
        ("--ranks 4 --optimizer shampoo", "adamw"),
        ("", "--ranks or --nodes is required"),
        ("--ranks 8 --nodes 4", "cannot go with"),
        ("--ranks 8 --node-size 2", "--nodes 4 --node-size 8"),
        ("--nodes 4", "needs a --node-size"),
        ("--nodes 4 --node-size 0", "needs a --node-size"),
        ("--nodes 1 --node-size 8", "nothing is compressed inside a node"),
        ("--nodes 1024 --node-size 8", "at most 4096"),
        ("--ranks 8 --spec topk:node_size=2", "--nodes with --node-size 2"),
        (NODES + "--spec topk:node-size=1", "Remove its node_size"),
    ],
)
def test_bad_arguments_name_the_fix(flags, message, plan, capsys):
    with pytest.raises(SystemExit):
        plan(flags)
    assert message in capsys.readouterr().err.split("error:")[1]
