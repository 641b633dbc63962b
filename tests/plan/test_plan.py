import sys

import pytest

from slimgrad import parse_spec
from slimgrad.plan import __main__ as command
from slimgrad.plan import prediction
from slimgrad.plan.prediction import Cost, Setting, break_even, step_time

GIGABYTE_A_SECOND = 8e9 * 1514 / 1448


def test_what_leaves_during_backward_is_hidden_but_for_the_last_bucket():
    cost = Cost(work=0.1, sent=1e9, early=1.0, buckets=4, hops=100)
    assert step_time(cost, Setting(3.0, GIGABYTE_A_SECOND)) == pytest.approx(3.35)
    assert step_time(cost, Setting(0.3, GIGABYTE_A_SECOND)) == pytest.approx(1.25)
    assert step_time(cost, Setting(3.0, GIGABYTE_A_SECOND, 0.01, False)) == pytest.approx(5.1)


def test_compression_stops_paying_where_its_work_equals_the_time_saved():
    ours, dense = Cost(1.0, 0, 1.0, 1, 0), Cost(0.0, 1e9, 1.0, 1, 0)
    assert break_even(ours, dense, Setting(1, 1)) == pytest.approx(GIGABYTE_A_SECOND, rel=0.03)
    assert break_even(ours._replace(sent=2e9), dense, Setting(1, 1)) == 0


def test_bytes_include_every_rank_and_the_dense_rounds():
    def sent(spec, ranks):
        return prediction.compressed(parse_spec(spec), 100_000, ranks, "cpu").sent

    assert sent("topk", 9) == 8 * sent("topk", 2)
    assert sent("liec:period=10,density=0.001", 2) == pytest.approx(80_000, rel=0.01)


def plan(monkeypatch, **changes):
    given = {"parameters": "0.1M", "step-time": "20ms", "ranks": "4", "bandwidth": "100 Mbit/s"}
    flags = [f"--{key}={value}" for key, value in (given | changes).items()]
    monkeypatch.setattr(sys, "argv", ["plan", *flags])
    command.main()


def test_the_command_prints_a_line_for_each_method(monkeypatch, capsys):
    plan(monkeypatch)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Predicted for 4 ranks at 100.0 Mbit/s")
    assert lines[2].split()[:2] == ["dense", "0.60"]
    assert [line.split()[0] for line in lines[3:-1]] == ["fp16", *command._SPECS]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("bandwidth", "100", "like 100Mbit"),
        ("bandwidth", "100MB/s", "like 100Mbit"),
        ("parameters", "0", "like 25M"),
        ("ranks", "1", "from 2 to"),
        ("spec", "tpok", "did you mean 'topk'"),
    ],
)
def test_bad_arguments_are_named(key, value, message, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        plan(monkeypatch, **{key: value})
    assert message in capsys.readouterr().err
