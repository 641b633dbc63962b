"""`memory_report` says what a real training step would hold, and changes nothing."""

import copy
import pickle

import pytest
import torch
from torch import nn

import slimgrad
from benchmarks.dropit.models import SHAPES
from slimgrad.dropit.checkpointing import checkpoint_blocks
from slimgrad.dropit.peak import Meter
from tests.dropit.equations import backward, expected
from tests.dropit.test_use import LAYERS, Model, X, ours
from tests.models import assert_same


def test_it_counts_by_layer_type_and_disturbs_nothing():
    model = Model()
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = slimgrad.memory_report(model, X)
    assert_same(dict(model.state_dict()), dict(before))
    assert torch.equal(torch.get_rng_state(), stream)
    assert all(p.grad is None for p in model.parameters())
    assert b"slimgrad" not in pickle.dumps(model)
    stock, keep, lossless, quantize, *_ = report.saved.values()
    assert stock["Conv2d"] == X.nbytes
    assert stock["BatchNorm2d"] == 4 * (8 * 8 * 16 * 16 + 2 * 8)
    assert sum(quantize.values()) < sum(lossless.values()) < sum(keep.values())
    assert "BatchNorm2d" in str(report)

    applied = slimgrad.memory_report(ours(model, drop=0.95), x=X)
    assert applied.saved["stock"] == stock
    assert applied.saved["keep"]["Conv2d"] < keep["Conv2d"] / 2
    assert_same(backward(model, X), expected(Model(), X, 0.95, LAYERS))


def test_it_measures_training_whatever_the_mode():
    model = Model().eval()
    assert slimgrad.memory_report(model, X) == slimgrad.memory_report(Model(), X)
    assert not any(module.training for module in model.modules())


def test_labels_add_a_loss_to_a_model_that_has_none():
    model, x, labels = nn.Linear(8, 500), torch.randn(3, 10, 8), torch.zeros(3, 10).long()
    report = slimgrad.memory_report(model, x, labels=labels)
    assert report.saved["stock"]["loss"] >= 4 * 3 * 10 * 500
    assert slimgrad.memory_report(model, {"input": x, "labels": labels}) == report


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, **_: nn.Linear.forward(self, x),
        lambda self, x: (nn.Linear.forward(self, x), x),
    ],
)
def test_labels_add_a_loss_whatever_the_model_takes_or_returns(forward):
    model, labels = type("Own", (nn.Linear,), {"forward": forward})(8, 500), torch.zeros(30).long()
    report = slimgrad.memory_report(model, torch.randn(30, 8), labels=labels)
    assert report.saved["stock"]["loss"] >= 4 * 30 * 500


def test_a_model_that_takes_a_whole_dict_gets_it():
    class Whole(nn.Linear):
        def forward(self, x):
            return super().forward(x["x"]) - x["y"]

    batch = {"x": torch.randn(30, 8), "y": torch.randn(30, 5)}
    assert slimgrad.memory_report(Whole(8, 5), batch).saved["stock"] == {"Whole": 4 * 30 * 8}


def real_peak(model, batch):
    hooks = [
        p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        for p in model.parameters()
    ]
    with Meter() as meter:
        output = model(**batch)
        output.loss.backward()
    for hook in hooks:
        hook.remove()
    return meter.peak


@pytest.mark.parametrize("name", ["Llama", "ResNet-50"])
def test_the_peaks_are_those_of_real_steps(name, monkeypatch):
    monkeypatch.setattr("slimgrad.dropit.peak._LARGE", 1000)
    model, batch = SHAPES[name](small=True)
    report = slimgrad.memory_report(model, batch)
    real = {"stock": real_peak(model, batch)}
    undo = checkpoint_blocks(model)
    real["checkpointing"] = real_peak(model, batch)
    undo()
    slimgrad.apply_dropit(model, "auto")
    real["auto"] = real_peak(model, batch)
    assert {column: report.peak[column] for column in real} == pytest.approx(real, rel=0.03)
    assert max(real["auto"], real["checkpointing"]) < real["stock"]
    assert "peak of a step" in str(report)


def test_with_checkpointing_a_transformer_needs_less_than_with_either():
    model, batch = SHAPES["Llama"](small=True)
    model.model.layers.extend(copy.deepcopy(model.model.layers))
    model.config.num_hidden_layers = 4
    apart = slimgrad.memory_report(model, batch).peak
    model.gradient_checkpointing_enable()
    slimgrad.apply_dropit(model, "auto")
    assert real_peak(model, batch) < min(apart["auto"], apart["checkpointing"])
