"""DropIT beside the other things that training scripts do."""

import copy
import gc
import inspect
import pickle
import weakref
from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import slimgrad
from slimgrad import ConfigError
from slimgrad.dropit.options import Options, parse_options
from tests.dropit.equations import backward, count_saved, expected
from tests.dropit.test_other_layers import Calls
from tests.models import assert_same, seeded

LAYERS = ["stem", "block.up", "block.down", "head"]
X = torch.randn(8, 3, 18, 18, generator=seeded(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1)


class Model(nn.Module):
    def __init__(self, through=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.block, self.head, self.through = Block(), nn.Linear(512, 5), through

    def middle(self, x):
        return self.block(F.max_pool2d(self.norm(x).relu_(), 2)).relu()

    def forward(self, x):
        x = self.stem(x)
        return self.head(
            (self.through(self.middle, x) if self.through else self.middle(x)).flatten(1)
        )


def ours(model=None, **options):
    slimgrad.apply_dropit(model := model or Model(), **{"drop": 0.8, "select": "paper", **options})
    return model


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({}, LAYERS),
        ({"other_layers": "keep"}, LAYERS),
        ({"include": "block"}, LAYERS[1:3]),
        ({"exclude": ["head", "u*"]}, ["stem", "block.down"]),
        ({"include": ["block", "head"], "exclude": "block.down"}, ["block.up", "head"]),
        ({"other_layers": "quantize", "exclude": "block,norm"}, ["stem", "head"]),
    ],
)
def test_a_whole_model_follows_the_equations(options, layers):
    assert_same(backward(ours(**options), X), expected(Model(), X, 0.8, layers))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": 1}, "at least 0 and below 1"),
        ({"drop": "atuo"}, "or else auto"),
        ({"drop": "auto,bits=3", "bits": 4}, "twice"),
        ({"drop": 90}, "such as 0.9 or 90%"),
        ({"other_layers": "quantise"}, "did you mean 'quantize'"),
        ({"values": "int8"}, "one of exact, bf16"),
        ({"drop": "auto", "bits": 1}, "from 2 to 8"),
        ({"head": True}, "one of keep, sliced"),
        ({"exclude": ["head", "haed"]}, "exclude: 'haed' matches no module"),
        ({"include": "norm"}, "'norm' matches no linear or convolution layer"),
    ],
)
def test_bad_settings_change_nothing(options, message):
    model = Model()
    with pytest.raises(ConfigError, match=message):
        slimgrad.apply_dropit(model, **options)
    assert_same(backward(model, X), backward(Model(), X))


def test_settings_come_as_a_share_as_text_or_as_a_dict():
    assert parse_options(0.9) == parse_options("90%") == parse_options({"Drop": "0.9"})
    assert parse_options(True) == parse_options({}) == Options()
    full = Options(0.5, "quantize", "bf16", ("a", "b*"), ("c",))
    assert parse_options("0.5, other-layers=Quantize,values=bf16,include=a,b*,exclude=c") == full
    assert parse_options(str(full)) == full


def test_auto_fills_in_only_what_is_not_given():
    assert parse_options("auto") == Options(0, "rebuild", head="sliced")
    assert parse_options({"drop": "Auto", "bits": 3}) == Options(
        0, "rebuild", bits=3, head="sliced"
    )
    assert parse_options("auto,other_layers=keep,head=keep") == Options(other_layers="keep")
    assert parse_options("auto,include=a").drop == 0.7


def test_the_model_is_as_before_and_can_be_restored():
    model, stock = Model(), Model()
    first = slimgrad.apply_dropit(model, drop=0.1)
    handle = slimgrad.apply_dropit(model, drop=0.8, select="paper")
    first.remove()
    assert list(model.state_dict()) == list(stock.state_dict())
    assert (repr(model), type(model)) == (repr(stock), type(stock))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    pending = model(X).sum()
    handle.remove()
    pending.backward()
    assert b"slimgrad" not in pickle.dumps(model)
    assert_same(backward(model, X), backward(stock, X))
    for twin in copies:
        assert_same(backward(twin, X), expected(Model(), X, 0.8, LAYERS))


@pytest.mark.parametrize("other_layers", ["lossless", "quantize", "rebuild"])
def test_several_forward_and_backward_passes(other_layers):
    model = ours(other_layers=other_layers)
    torch.manual_seed(0)
    apart = [torch.autograd.grad(model(x).sum(), model.stem.weight)[0] for x in (X, -X)]
    torch.manual_seed(0)
    loss = model(X).sum() + model(-X).sum()
    for _ in range(2):
        (together,) = torch.autograd.grad(loss, model.stem.weight, retain_graph=True)
        torch.testing.assert_close(together, sum(apart))


def offload(function, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        return function(x)


@pytest.mark.parametrize("other_layers", ["lossless", "quantize", "rebuild"])
@pytest.mark.parametrize(
    "through",
    [partial(checkpoint, use_reentrant=False), offload],
    ids=["checkpoint", "offload"],
)
def test_checkpointing_and_offloading_change_no_gradient(through, other_layers):
    wanted = backward(ours(other_layers=other_layers), X)
    assert_same(backward(ours(Model(through), other_layers=other_layers), X), wanted)
    whole = ours(other_layers=other_layers)
    assert_same(backward(whole, X, partial(through, whole)), wanted)


@pytest.mark.parametrize("other_layers", ["lossless", "quantize", "rebuild"])
def test_reentrant_checkpointing_rounds_nothing(other_layers):
    """Its inputs become leaves, which hides whether the script reads a gradient upstream."""
    through = partial(checkpoint, use_reentrant=True)
    assert_same(backward(ours(Model(through), other_layers=other_layers), X), backward(ours(), X))


def test_checkpointing_still_saves_its_memory():
    saved = count_saved(ours(Model(partial(checkpoint, use_reentrant=False))), X)
    assert saved.keys() == {"Conv2d", "Model", "Linear"}


def test_with_gradients_off_nothing_is_watched_and_no_graph_breaks():
    model = ours().eval()
    with torch.no_grad():
        whole = torch.compile(model, backend="eager", fullgraph=True)
        assert_same(whole(X), Model().eval()(X))


@pytest.mark.parametrize("late", [False, True])
def test_lora_adapters_drop_and_their_frozen_base_stores_nothing(late):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=["up", "head"], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, model)

    model = adapted(ours()) if late else ours(adapted(Model()))
    layers = [f"{name}.lora_{side}.default" for name in ("block.up", "head") for side in "AB"]
    assert_same(backward(model, X), expected(adapted(Model()), X, 0.8, layers))
    assert "Conv2d" not in count_saved(model, X.clone().requires_grad_())


def test_activations_are_freed_at_once_and_the_stored_forms_with_the_graph():
    model, seen = ours(other_layers="quantize"), []
    for layer in [*model.modules()][2:]:  # The model's own input stays, for a second pass.
        layer.register_forward_pre_hook(
            lambda _, x: seen.append(weakref.ref(x[0].untyped_storage()))
        )
    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: stored.append(weakref.ref(x)) or x, lambda x: x
        ):
            stored = []
            loss = model(X.clone()).sum()
        assert not any(ref() is not None for ref in seen)
        del loss
        assert all(ref() is None or ref().dtype is torch.float32 for ref in stored)
    finally:
        gc.enable()


def test_a_function_that_is_defined_in_each_step_is_freed_with_what_it_holds():
    def body(x, w):
        masks.append(weakref.ref(mask := x > 0))

        class Straight(torch.autograd.Function):
            forward = staticmethod(lambda _, y: y.round())
            backward = staticmethod(lambda _, gradient: gradient * mask)

        return F.linear(Straight.apply(x), w)

    masks = []
    slimgrad.apply_dropit(model := Calls(body), "auto")
    model(nn.Parameter(torch.randn(128, 64)) * 1).sum().backward()
    gc.collect()
    assert [mask() for mask in masks] == [None]


def test_a_weight_changed_before_backward_is_still_an_error():
    model = ours()
    loss = model(X).sum()
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_forward_pass_that_fails_leaves_nothing_behind(error):
    def fail(*_):
        raise error

    model = ours()
    with model.block.down.register_forward_pre_hook(fail), pytest.raises(error):
        model(X)
    assert_same(backward(model, X), expected(Model(), X, 0.8, LAYERS))
    assert not torch.overrides._get_current_function_mode_stack()


def test_an_interrupted_pass_does_not_touch_other_code():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = ours(other_layers="quantize"), torch.randn(100, 100, requires_grad=True)
    (stock,) = torch.autograd.grad(F.gelu(x).sum(), x)
    with model.head.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(X)
    assert_same(torch.autograd.grad(F.gelu(x).sum(), x)[0], stock)
    model(X)


def test_autocast_still_shares_one_copy_of_a_weight_between_calls():
    layer = nn.Linear(256, 256)
    model = ours(nn.Sequential(*[layer] * 20))
    with torch.autocast("cpu"):
        assert count_saved(model, torch.randn(8, 256))["Linear"] < 1.2 * layer.weight.nbytes / 2


@pytest.mark.parametrize("key", ["include", "exclude"])
def test_patterns_reach_the_projection_inside_multihead_attention(key):
    layer, x = nn.TransformerEncoderLayer(16, 2, 16, 0.0), torch.randn(5, 3, 16)
    stock = backward(layer, x)
    found = backward(ours(layer, **{key: "out_proj"}), x)
    for name, named in ("out_proj.weight", True), ("in_proj_weight", False):
        exact = torch.equal(found[f"self_attn.{name}"], stock[f"self_attn.{name}"])
        assert exact == (named == (key == "exclude"))


def test_a_frozen_part_keeps_its_fused_inference_path():
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1)
    model, x, padded = nn.ModuleList([teacher]).eval(), torch.randn(2, 4, 16), torch.arange(4) > 2
    model.forward = torch.no_grad()(lambda: teacher(x, src_key_padding_mask=padded.repeat(2, 1)))
    stock = model()
    torch.testing.assert_close(ours(model)(), stock)


def test_function_transforms_get_the_stock_model():
    layer, x = nn.Linear(64, 64), torch.randn(3, 64)
    transforms = torch.vmap(layer), torch.func.jacrev(layer), torch.func.jacfwd(layer)
    stock = [transform(x) for transform in transforms]
    ours(layer, other_layers="quantize")
    torch.testing.assert_close([transform(x) for transform in transforms], stock)
