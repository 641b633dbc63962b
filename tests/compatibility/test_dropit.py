"""DropIT's calls, and the objects that they return."""

import pytest
import torch

import slimgrad
from tests.compatibility.probe import Probe, X, assert_settings, assert_stock


@pytest.mark.parametrize(
    ("arguments", "keywords", "expected"),
    [
        ((), {}, {}),
        ((0.9,), {}, {"drop": 0.9}),
        ((0.5,), {"other_layers": "keep"}, {"drop": 0.5, "other_layers": "keep"}),
        ((), {"drop": 0.8, "other_layers": "quantize"}, {"drop": 0.8, "other_layers": "quantize"}),
        ((), {"other_layers": "lossless", "values": "exact", "include": None, "exclude": None}, {}),
        ((), {"values": "bf16"}, {"values": "bf16"}),
        ((), {"include": "first"}, {"layers": "first"}),
        ((), {"include": ["sec*"]}, {"layers": "second"}),
        ((), {"include": "first,second"}, {}),
        ((), {"exclude": "first"}, {"layers": "second"}),
        ((), {"exclude": ("second", "gelu"), "other_layers": "quantize"}, {"layers": "first"}),
    ],
)
def test_apply_dropit(arguments, keywords, expected):
    model = Probe()
    handle = slimgrad.apply_dropit(model, *arguments, **keywords)
    assert_settings(model, **expected)
    handle.remove()
    assert_stock(model)


def test_applying_again_replaces_the_settings():
    model = Probe()
    slimgrad.apply_dropit(model, 0.5, other_layers="quantize")
    slimgrad.apply_dropit(model, drop=0.9)
    assert_settings(model, 0.9)


@pytest.mark.parametrize(
    "bad",
    [{"drop": 1}, {"other_layers": "all"}, {"values": "fp4"}, {"include": "x"}, {"exclude": "x"}],
)
def test_a_bad_setting_is_a_config_error(bad):
    with pytest.raises(slimgrad.ConfigError):
        slimgrad.apply_dropit(Probe(), **bad)(X)


def test_memory_report_counts_bytes_by_column_and_layer_type():
    model = Probe()
    report = slimgrad.memory_report(model, X)
    saved = report.saved
    assert saved["stock"] == {"Linear": 2 * X.nbytes, "ReLU": X.nbytes, "GELU": X.nbytes}
    assert 0 < saved["keep"]["Linear"] < 0.4 * saved["stock"]["Linear"]
    assert saved["keep"]["ReLU"] == X.nbytes > 16 * saved["lossless"]["ReLU"]
    assert saved["lossless"]["GELU"] == X.nbytes > 4 * saved["quantize"]["GELU"]
    assert all(word in str(report) for word in ("Linear", "stock", "lossless", "quantize"))
    assert_stock(model)


def test_memory_report_passes_arguments_on_and_uses_the_applied_settings():
    model = Probe()
    usual = slimgrad.memory_report(model, X, 2.0)
    assert slimgrad.memory_report(model, x=X, scale=2.0).saved == usual.saved
    doubled = slimgrad.memory_report(model, X, scale=torch.ones((), requires_grad=True))
    assert sum(doubled.saved["stock"].values()) > sum(usual.saved["stock"].values())
    slimgrad.apply_dropit(model, 0.9)
    report = slimgrad.memory_report(model, X)
    assert report.saved["keep"]["Linear"] < usual.saved["keep"]["Linear"] / 2
    assert_settings(model, 0.9)
