import pytest

from slimgrad.plan.comparison import Row
from slimgrad.plan.memory import Memory
from slimgrad.plan.prediction import Cost, Setting, break_even, step_time
from slimgrad.plan.recommendation import recommend

GIGABYTE_A_SECOND = 8e9 * 1514 / 1448


def test_what_leaves_during_backward_is_hidden_but_for_the_last_bucket():
    cost = Cost(work=0.1, sent=1e9, early=1.0, buckets=4, hops=100)
    assert step_time(cost, Setting(3.0, GIGABYTE_A_SECOND)) == pytest.approx(3.35)
    assert step_time(cost, Setting(0.3, GIGABYTE_A_SECOND)) == pytest.approx(1.25)
    assert step_time(cost, Setting(3.0, GIGABYTE_A_SECOND, 0.01, False)) == pytest.approx(5.1)


def test_what_is_fetched_ahead_hides_behind_the_forward_pass_too():
    cost = Cost(work=0.1, sent=1e9, early=1.0, buckets=4, hops=0, cover=1.0)
    assert step_time(cost, Setting(0.3, GIGABYTE_A_SECOND)) == pytest.approx(1.175)


def test_compression_stops_paying_where_its_work_equals_the_time_saved():
    ours, dense = Cost(1.0, 0, 1.0, 1, 0), Cost(0.0, 1e9, 1.0, 1, 0)
    assert break_even(ours, dense, Setting(1, 1)) == pytest.approx(GIGABYTE_A_SECOND, rel=0.03)
    assert break_even(ours._replace(sent=2e9), dense, Setting(1, 1)) == 0


@pytest.mark.parametrize(
    ("times", "best"),
    [
        ((10, 5, 2, 1.95), "auto"),
        ((10, 5, 2, 1), "two_way"),
        ((10, 5, 6, 7), "hybrid"),
        ((10, 9.9, 9.8, 9.7), "dense"),
    ],
)
def test_a_row_is_recommended_only_for_a_clear_gain(times, best):
    rows = [
        Row(name, Cost(time, 0, 0, 1, 0), Memory(0, 0, 0, 0))
        for name, time in zip(["dense", "hybrid", "auto", "two_way"], times, strict=True)
    ]
    assert recommend(rows[:2], rows[2:], lambda row: row.cost.work).name == best


@pytest.mark.parametrize(("time", "best"), [(0.7, "auto"), (0.6, "local_steps")])
def test_local_steps_must_also_pay_for_their_loss(time, best):
    costs = {"auto": Cost(1, 0, 0, 1, 0), "local_steps": Cost(time, 0, 0, 1, 0, streams=True)}
    rows = [Row(name, cost, Memory(0, 0, 0, 0)) for name, cost in costs.items()]
    assert recommend([], rows, lambda row: row.cost.work).name == best
