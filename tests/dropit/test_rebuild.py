"""`rebuild` stores nothing for a result that follows cheaply from what is stored already."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import slimgrad
from tests.dropit.equations import backward, count_saved, distance
from tests.dropit.test_other_layers import Calls, batch_norm, compare, data
from tests.models import assert_same, seeded


def rms_norm(x, w):
    return w[0] * (x * x.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt())


def gelu_by_hand(x, _):
    return 0.5 * x * (1.0 + torch.tanh(0.8 * (x + 0.044715 * torch.pow(x, 3.0))))


def attention(x, _):
    return F.scaled_dot_product_attention(x + 1, x.flip(0), -x, is_causal=True)


# What precedes a linear layer, and the bits that both may keep for each entry of its input.
CHAINS = {
    "layer_norm": (lambda x, w: F.layer_norm(x, (64,), w[0], w[1]), 6),
    "rms_norm": (lambda x, w: F.rms_norm(x, (64,), w[0]), 10),  # A CPU also saves x / rms.
    "RMS norm by hand": (rms_norm, 6.5),
    "gelu": (lambda x, _: F.gelu(x), 5),
    "gelu by hand": (gelu_by_hand, 5),
    "quick gelu": (lambda x, _: x * torch.sigmoid(1.702 * x), 5),
    "tanh": (lambda x, _: x.tanh(), 9),
    "silu in place": (lambda x, _: F.silu(x, inplace=True), 5),
    "a gate": (lambda x, _: F.silu(x) * x.flip(0), 10),
    "gelu and dropout": (lambda x, _: F.dropout(F.gelu(x), 0.2), 6),
    "batch_norm and ReLU": (lambda x, w: batch_norm(True)(x, w).relu_(), 6.5),
    "attention": (attention, 21),
}


def check_a_chain(name, x):
    chain, bits = CHAINS[name]
    model = Calls(lambda x, w: F.linear(chain(x, w), w))
    stock, ours, _ = compare(model, "rebuild", x)
    assert_same(ours.pop("output"), stock.pop("output"))
    assert all(0 < distance(ours[key], stock[key]) < 0.2 for key in stock)
    assert 8 * sum(count_saved(model, nn.Parameter(x) * 1).values()) < bits * x.numel()


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_stored_once(name):
    check_a_chain(name, data())


@pytest.mark.parametrize("name", [name for name in CHAINS if name != "tanh"])  # It has 8 bits.
def test_the_error_falls_with_each_bit(name):
    """A recipe that were wrong would leave an error that no precision removes."""
    model = Calls(lambda x, w: F.linear(CHAINS[name][0](x, w), w))
    stock, errors = backward(model, data())["weight"], []
    for bits in (2, 4, 8):
        slimgrad.apply_dropit(model, "auto", bits=bits)
        errors.append(distance(backward(model, data())["weight"], stock))
    assert errors[0] > 2 * errors[1] > 4 * errors[2]
    assert errors[2] < 0.02


EDITS = {
    "in place": lambda y: y.mul_(-3),
    "through a view": lambda y: y[1:].neg_(),
    "by index": lambda y: y.__setitem__(slice(2), 5.0),
    "with gradients off": torch.no_grad()(lambda y: y.add_(4)),
    "through data": lambda y: y.data.add_(4),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_result_that_the_script_changes_is_not_rebuilt(edit):
    def function(x, w):
        EDITS[edit](y := F.gelu(x))
        return F.linear(y, w)

    stock, ours, _ = compare(function, "rebuild", data())
    assert distance(ours["weight"], stock["weight"]) < 0.2


@pytest.mark.parametrize("minus", [torch.sub, lambda u, v: u + -v, lambda u, v: u.add(v, alpha=-1)])
def test_the_difference_of_two_close_tensors_is_not_rebuilt(minus):
    def function(x, w):
        u, v = x + 1, x + 1 + 0.01 * x.flip(0)
        return 0 * (F.linear(u, w) + F.linear(v, w)) + minus(u, v).square()

    stock, ours, _ = compare(function, "rebuild", data())
    assert distance(ours["input"], stock["input"]) < 0.2


@pytest.mark.parametrize("name", ["RMS norm by hand", "layer_norm"])
def test_a_norm_does_not_push_like_tokens_to_grow_or_shrink(name):
    """Early in training, a large common vector is most of each token."""
    rows = torch.randn(2048, 64, generator=seeded(5))
    model, x = Calls(CHAINS[name][0]), nn.Parameter(rows[0] + 0.05 * rows)
    slimgrad.apply_dropit(model, "auto", bits=3)
    (gradient,) = torch.autograd.grad(model(x * 1), x, rows[1].expand_as(x))
    along = F.cosine_similarity(gradient, x)
    assert along.mean().abs() < 0.1 * along.std()


def test_large_attention_scores_do_not_blow_up_the_gradient():
    """Trained models have keys with a large common part, which moves no probability."""
    common = 40 * torch.randn(64, generator=seeded(5))
    model = Calls(lambda x, _: F.scaled_dot_product_attention(2 * x, x.flip(0) + common, -x))
    stock, ours, _ = compare(model, "rebuild", data())
    assert distance(ours["input"], stock["input"]) < 0.15


def test_autocasts_copies_of_weights_are_not_kept():
    layer, x = nn.Linear(256, 256), torch.randn(8, 256, requires_grad=True)
    run = torch.autocast("cpu")(layer)
    stock = backward(layer, x, run)
    slimgrad.apply_dropit(layer, "auto")
    assert_same(backward(layer, x, run), stock)
    with torch.autocast("cpu"):
        assert count_saved(layer, x) == {"Linear": x.nbytes // 2}


class Spy(TorchDispatchMode):
    """Lists what `look` finds at each operator."""

    def __init__(self, look):
        super().__init__()
        self.look, self.found = look, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.found.append(self.look(func, *args))
        return func(*args, **kwargs or {})


def test_layers_that_share_an_input_share_its_cast_in_the_backward_pass():
    def casts(layers):
        def body(x, w):
            x = rms_norm(x, w)
            return sum(F.linear(x, w) for _ in range(layers))

        slimgrad.apply_dropit(model := Calls(body), "auto")
        with torch.autocast("cpu"):
            loss = model(nn.Parameter(x) * 1).sum()
        with Spy(narrows_the_input) as spy:
            loss.backward()
        return sum(spy.found)

    def narrows_the_input(func, y=None, *_):
        return func is torch.ops.aten._to_copy.default and (y.shape, y.dtype) == (x.shape, x.dtype)

    x = torch.randn(256, 64, generator=seeded(0))
    assert casts(3) == casts(1) == 1


def test_attentions_second_run_has_the_first_ones_kernel_and_leaves_the_scripts_choice():
    slimgrad.apply_dropit(model := Calls(attention), "auto")
    x = nn.Parameter(torch.randn(2, 2, 64, 64, generator=seeded(0)))
    loss = model(x * 1).square().sum()
    loss.backward(retain_graph=True)
    first, x.grad = x.grad, None
    with sdpa_kernel(SDPBackend.MATH):
        loss.backward()
        assert torch.backends.cuda.math_sdp_enabled()
        assert not torch.backends.cuda.flash_sdp_enabled()
    assert_same(x.grad, first)


def test_a_second_run_takes_no_kernel_of_attention_from_other_threads():
    slimgrad.apply_dropit(model := Calls(attention), "auto")
    loss = model(nn.Parameter(torch.randn(2, 2, 64, 64)) * 1).sum()
    with Spy(lambda *_: torch.backends.cuda.math_sdp_enabled()) as spy:
        loss.backward()
    assert set(spy.found) == {True}
