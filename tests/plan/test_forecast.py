"""What a trial makes of its measurements."""

import pytest

from slimgrad.plan.forecast import Forecast, Pace
from slimgrad.plan.link import Link
from slimgrad.plan.prediction import PAYLOAD
from slimgrad.plan.timing import Echo, Rank
from slimgrad.runners.trial.report import Figures, report

ENTRIES = 100_000


def printed(link, seconds, spec="auto", optimizer="adamw"):
    """Rank 1 computes for longer, and sets the pace."""
    forecast = Forecast([Rank(spec, Echo(2), [ENTRIES], optimizer=optimizer).synchronizer], link)
    paces = (Pace(seconds, computing, 0, 1, 4000, 4 * ENTRIES, 10) for computing in (0.5, 1.0))
    gauge = {"progress": 0.9, "alignment": 0.8}
    ranks = [Figures(host, 30, pace, 2e9, gauge) for host, pace in zip("ab", paces, strict=True)]
    return [" ".join(line.split()) for line in report(ranks, forecast, forecast.job)]


def test_stock_is_priced_at_the_rate_of_its_own_rings():
    lines = printed(Link(8e5, 0.0, 4e5 / PAYLOAD, 0.1), 1.05)
    assert "computing 1.000 s a step" in lines
    assert "stock 0.400 10.000 s 1.00x predicted" in lines
    assert "auto 0.004 1.050 s 9.52x measured" in lines
    assert "alignment 0.80 under auto; 1 is ideal, and so short a run reads lower" in lines
    assert lines[-1] == "--compression auto"


def test_on_a_quick_link_it_says_that_stock_is_as_fast():
    lines = printed(Link(1e10, 1e-5, 1e10, 1e-5), 1.02)
    assert lines[-2].startswith("Stock is as fast")
    assert lines[-1] == "Recommended: stock, with no compression"


def test_on_a_far_link_it_takes_local_steps():
    assert printed(Link(8e5, 0.2, 8e5, 0.2), 2.0)[-1].startswith("--compression local_steps")


@pytest.mark.parametrize(("optimizer", "fit"), [("adamw", False), ("sgd", True)])
def test_only_specs_that_fit_the_optimizer_are_shown(optimizer, fit):
    names = {line.partition(" ")[0] for line in printed(Link(8e5, 0, 8e5, 0), 1, "auto", optimizer)}
    assert {name in names for name in ("topk", "liec", "momentum_delta")} == {fit}
    assert ("local_steps" in names) != fit
