"""`lossless` changes no gradient, and `quantize` changes them little."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import slimgrad
from benchmarks.dropit.models import SHAPES
from tests.dropit.equations import backward, count_saved, distance, loss_and_gradients
from tests.models import assert_same, seeded


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(64, 64, generator=seeded(3)))

    def forward(self, x):
        return self.function(x, self.weight)


def compare(function, other_layers, x):
    """Return stock's results, ours, and how many times less is saved."""
    model = function if isinstance(function, nn.Module) else Calls(function)
    model.to(x)
    results, saved = [], []
    for _ in range(2):
        saved.append(sum(count_saved(model, nn.Parameter(x.clone()) * 1).values()))
        results.append(backward(model, x))
        slimgrad.apply_dropit(model, drop=0, other_layers=other_layers)
    return *results, saved[0] / max(saved[1], 1) if saved[0] else 1


def data(dtype=torch.float32, shape=(4, 6, 21, 64)):
    return torch.randn(shape, generator=seeded(0), dtype=dtype)


LOSSLESS = {
    "ReLU": (lambda x, _: nn.ReLU()(x), 32),
    "ReLU in place": (lambda x, _: nn.ReLU(inplace=True)(x), 32),
    "torch.relu": (lambda x, _: torch.relu(x), 32),
    "relu_ of a view": (lambda x, _: (x[:, 2:].relu_(), x)[1], 32),
    "leaky_relu": (lambda x, _: F.leaky_relu(x, 0.2, inplace=True), 32),
    "ReLU6": (lambda x, _: nn.ReLU6(inplace=True)(4 * x), 32),
    "hardtanh": (lambda x, _: F.hardtanh(x, -0.5), 32),
    "dropout": (lambda x, _: F.dropout(x, 0.3), 32),
    "dropout in place": (lambda x, _: nn.Dropout(0.1, inplace=True)(x), 32),
    "torch.dropout": (lambda x, _: torch.dropout(x, p=0.7, train=True), 32),
    "dropout of all": (lambda x, _: F.dropout(x, 1.0), 1),
    "MaxPool2d": (lambda x, _: nn.MaxPool2d(2)(x), 24),
    "max_pool2d": (lambda x, _: F.max_pool2d(x, (3, 2), (2, 3), 1, (2, 1), ceil_mode=True), 24),
    "a window wider than a row": (lambda x, _: torch.max_pool2d(x[..., :2], [3], [1], [1]), 24),
    "max_pool1d": (lambda x, _: F.max_pool1d(x[0], 3, 2, 1, return_indices=True)[0], 24),
    "max_pool3d": (lambda x, _: F.max_pool3d(x[None], 2, padding=1), 24),
    "a large window": (lambda x, _: F.max_pool2d(x, (20, 30)), 24),
    "adaptive_max_pool2d": (lambda x, _: F.adaptive_max_pool2d(x, 3), 24),
    "attention": (lambda x, _: F.scaled_dot_product_attention(x, x, x, dropout_p=0.2), 1.05),
}


@pytest.mark.parametrize("kind", ["fp32", "fp64", "bf16", "channels_last"])
@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless(name, kind):
    function, least = LOSSLESS[name]
    x = data({"fp64": torch.double, "bf16": torch.bfloat16}.get(kind, torch.float32))
    x[0, 0, :3, :3] = torch.finfo(x.dtype).tiny
    x[1, 2, 3, 4], x[2, 1, :4, :4] = (0, 0) if name == "attention" else (torch.nan, -torch.inf)
    if name in ("ReLU6", "hardtanh"):  # Stock's own slope at NaN depends on the layout.
        x[1, 2, 3, 4] = torch.inf
    if kind == "channels_last":
        x = x.contiguous(memory_format=torch.channels_last)
    stock, ours, smaller = compare(function, "lossless", x)
    assert_same(ours, stock)
    assert kind != "fp32" or smaller >= least


def batch_norm(training):
    norm = nn.BatchNorm2d(6, momentum=0).train(training)
    scales = torch.logspace(-3, 2, 6)
    norm.running_mean, norm.running_var = 30 * scales, scales**2
    return lambda x, w: F.batch_norm(
        (x + 30) * scales[:, None, None].to(x),
        norm.running_mean.to(x),
        norm.running_var.to(x),
        w[0, :6],
        w[1, :6],
        training,
    )


def then_a_layer(function):
    """Only what a layer takes is rounded. A frozen one saves nothing itself."""
    return lambda x, w: F.linear(
        function(x, w), nn.Parameter(torch.ones(1, 64).to(x), requires_grad=False)
    )


def written_attention(x, _):
    return (x @ x.flip(0).mT / 8).softmax(-1) @ x.relu()


QUANTIZED = {
    "gelu": (lambda x, _: F.gelu(x, approximate="tanh"), 7, 0.05),
    "silu in place": (lambda x, _: (F.silu(x, inplace=True), x)[1], 7, 0.05),
    "tanh": (then_a_layer(lambda x, _: x.tanh()), 3.7, 0.01),
    "layer_norm": (lambda x, w: F.layer_norm(x, (64,), w[0], w[1]), 5.9, 0.15),
    "rms_norm": (lambda x, w: F.rms_norm(x, (64,), w[0]), 5.9, 0.15),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w[0, :6]), 3.7, 0.01),
    "batch_norm": (batch_norm(True), 7, 0.15),
    "batch_norm, frozen": (batch_norm(False), 7, 0.15),
    "product": (then_a_layer(lambda x, _: x * x.flip(0)), 7, 0.15),
    "power": (then_a_layer(lambda x, _: x**3), 7, 0.2),
    "written attention": (written_attention, 3, 0.02),
    "matmul": (lambda x, w: x @ w, 3.7, 0.01),
    "linear": (lambda x, w: F.linear(x, w), 3.7, 0.01),
    "attention": (lambda x, _: F.scaled_dot_product_attention(x, x.flip(0), -x), 3.6, 0.02),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", QUANTIZED)
def test_quantize(name, channels_last):
    function, least, error = QUANTIZED[name]
    x = data().contiguous(memory_format=torch.channels_last) if channels_last else data()
    stock, ours, smaller = compare(function, "quantize", x)
    assert_same(ours["output"], stock["output"])
    for key, gradient in stock.items():
        assert (ours[key] - gradient).norm() <= error * gradient.norm()
    assert channels_last or smaller > least


@pytest.mark.parametrize("name", ["gelu", "layer_norm", "product", "batch_norm", "attention"])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("level", ["quantize", "rebuild"])
def test_a_non_finite_activation_still_gives_a_non_finite_gradient(name, bad, level):
    x = data()
    x[1, 2, 3, 4] = bad
    _, ours, _ = compare(QUANTIZED[name][0], level, x)
    assert not ours["input"].isfinite().all()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ w.T,
        lambda x, w: x[0, 0, :1] * (1 + w),
        lambda x, w: torch.einsum("abcd,de->abce", x, w.tanh().detach() * w.type_as(x)),
        lambda x, w: torch.matmul(x, torch.cat([w, w]).view(2, 1, 64, 64).repeat(2, 1, 1, 1)),
        lambda x, w: F.cross_entropy(x, x.softmax(1).detach(), reduction="none"),
        lambda x, w: F.gelu(x[0, 0]) * x[1, 0],
        lambda x, w: x.sigmoid().log() + F.softplus(x).log() + x.softmax(1).log(),
    ],
)
def test_weights_losses_and_small_tensors_are_left_alone(function, autocast):
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        stock, ours, _ = compare(function, "quantize", data())
    assert_same(ours["input"], stock["input"])


def check_a_whole_model(name, precision, device="cpu", noise=0):
    torch.manual_seed(0)
    model, batch = SHAPES[name](small=True)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    batch = {k: x.to(device, dtype if x.is_floating_point() else None) for k, x in batch.items()}
    step = partial(
        loss_and_gradients, model.to(device, dtype), batch, None, precision == "autocast"
    )
    loss, stock = step()
    slimgrad.apply_dropit(model, drop=0)
    assert distance(step()[1], stock) <= noise
    for setting in (0, "quantize"), ("auto",):
        slimgrad.apply_dropit(model, *setting)
        ours, gradients = step()
        torch.testing.assert_close(ours, loss)
        assert 0 < distance(gradients, stock) < 0.15


@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
@pytest.mark.parametrize("name", SHAPES)
def test_unmodified_hugging_face_models(name, precision):
    check_a_whole_model(name, precision)
