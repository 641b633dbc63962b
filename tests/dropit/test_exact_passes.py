"""Only a parameter's gradient may be rough. What is read, or differentiated again, is stock's."""

import copy
import gc
import random
import weakref
from functools import partial
from types import SimpleNamespace

import numpy
import peft
import pytest
import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import slimgrad
from benchmarks.dropit.models import SHAPES
from benchmarks.gpu.steps import alone
from tests.dropit.equations import count_saved, distance
from tests.dropit.test_other_layers import Calls
from tests.models import assert_same, flat, seeded

X = torch.randn(128, 64, generator=seeded(0))
LEVELS = "quantize", "rebuild"


class Network(nn.Module):
    def __init__(self, around=lambda body, x: body(x), first=lambda layer: layer):
        super().__init__()
        torch.manual_seed(0)
        parts = first(nn.Linear(64, 64)), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.2)
        more = nn.Linear(64, 64), nn.LayerNorm(64), nn.Hardswish(), nn.Linear(64, 64), nn.Tanh()
        self.body, self.around = nn.Sequential(*parts, *more, nn.Linear(64, 1)), around

    def forward(self, x):
        return self.around(self.body, x)


def both(use, level="rebuild", make=Network):
    """Return what `use` finds, with the gradients and buffers, in stock and then with DropIT."""
    results = []
    for applied in (False, True):
        model = make()
        if applied:
            slimgrad.apply_dropit(model, 0, level)
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(1)
        found = {"found": use(model), "next draw": torch.rand(1)}
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        results.append(found | gradients | dict(model.named_buffers()))
    return results


def saliency(model):
    model((x := X.clone().requires_grad_()) * 2).sum().backward()
    return x.grad


def retained(model):
    (x := nn.Parameter(X.clone()) * 2).retain_grad()
    model(x).sum().backward()
    return x.grad


def penalty(model, x):
    (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (gradient.norm(dim=1) - 1).square().mean().backward()
    return gradient.detach()


def hessian_times_vector(model):
    weights = list(model.parameters())
    gradients = torch.autograd.grad(model(X).square().mean(), weights, create_graph=True)
    return flat(torch.autograd.grad(sum(g.square().sum() for g in gradients), weights))


def meta_step(model):
    weights = dict(model.named_parameters())
    for _ in range(2):
        loss = torch.func.functional_call(model, weights, X).square().mean()
        steps = torch.autograd.grad(loss, [*weights.values()], create_graph=True)
        weights = {k: w - 0.1 * step for (k, w), step in zip(weights.items(), steps, strict=True)}
    return flat(weights.values()).detach()


def of_a_hidden_layer(model):
    seen = []
    model.body[0].register_forward_hook(lambda *call: seen.append(call[2]))
    return torch.autograd.grad(model(X).sum(), seen[0])[0]


def of_a_frozen_layer(model):
    seen = []
    model.body[0].requires_grad_(False)
    model.body[0].register_forward_hook(lambda *call: seen.append(call[2].requires_grad_()))
    model(X).sum().backward()
    return seen[0].grad


def with_a_later_hook(model):
    model.register_forward_pre_hook(lambda _, x: x[0] + 1, prepend=True)
    model.register_forward_pre_hook(lambda _, x: x[0] * 2)
    return hessian_times_vector(model)


USES = {
    "a frozen layer's output": of_a_frozen_layer,
    "hooks that change the input": with_a_later_hook,
    "saliency": saliency,
    "a retained gradient": retained,
    "a penalty": lambda model: penalty(model, X.clone().requires_grad_()),
    "a penalty on a generator's output": lambda model: penalty(model, nn.Parameter(X.clone()) * 2),
    "Hessian times vector": hessian_times_vector,
    "MAML": meta_step,
    "Grad-CAM": of_a_hidden_layer,
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("use", USES)
def test_a_gradient_that_is_a_value_is_stocks(use, level):
    stock, ours = both(USES[use], level)
    torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-6)


def test_a_parameters_gradient_is_rough_however_it_is_asked_for():
    def asked(model):
        return flat(torch.autograd.grad(model(X).square().mean(), [*model.parameters()]))

    def filled(model):
        model(X).square().mean().backward()
        return flat(p.grad for p in model.parameters())

    (stock, ours), (_, same) = both(asked), both(filled)
    assert 0.01 < distance(ours["found"], stock["found"]) < 0.15
    assert_same(ours["found"], same["found"])


def offloading(body, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        return body(x)


SETTINGS = {
    "checkpointing": partial(Network, partial(checkpoint, use_reentrant=False)),
    "offloading": partial(Network, offloading),
    "spectral norm": partial(Network, first=nn.utils.parametrizations.spectral_norm),
    "the older spectral norm": partial(Network, first=nn.utils.spectral_norm),
    "other generators": partial(Network, lambda f, x: f(x + random.random() * numpy.random.rand())),
}


@pytest.mark.parametrize("use", ["saliency", "a penalty on a generator's output"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_it_is_so_in_models_with_state_and_hooks(setting, use):
    stock, ours = both(USES[use], make=SETTINGS[setting])
    torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-6)


def test_it_is_so_under_autocast():
    def use(model):
        model.forward = torch.autocast("cpu")(model.forward)
        with torch.autocast("cpu"):
            loss = model(X).float().square().mean()
        return torch.autograd.grad(loss, model.body[0].weight, create_graph=True)[0].detach()

    assert_same(*both(use))


def test_it_is_so_with_the_attention_kernel_that_the_forward_pass_had():
    def use(model):
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(X).square().mean()
        return torch.autograd.grad(loss, model.weight, create_graph=True)[0].detach()

    def attend(x, w):
        return F.scaled_dot_product_attention(*[F.linear(x, w / 8)[None, None]] * 3)

    assert_same(*both(use, make=partial(Calls, attend)))


def forces(body, x):
    return torch.autograd.grad(body(x.requires_grad_()).sum(), x, create_graph=body.training)[0]


def inner_steps(body, x):
    """The gradient is that of a hidden value, so nothing shows in time that it will be taken."""
    h = body[0](x)
    for _ in range(2):
        h = h - torch.autograd.grad(body[1:](h).sum(), h, create_graph=body.training)[0]
    return h


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("around", [forces, inner_steps])
def test_a_model_that_differentiates_itself_returns_stocks_outputs(around, training):
    stock, ours = both(
        lambda m: m.train(training)(X.clone()).detach(), make=partial(Network, around)
    )
    assert_same(ours, stock)


def test_an_input_is_found_inside_any_object():
    def use(model):
        model(batch := SimpleNamespace(x=X.clone().requires_grad_())).sum().backward()
        return batch.x.grad

    assert_same(*both(use, make=partial(Network, lambda body, batch: body(batch.x))))


def test_a_pass_that_cannot_be_repeated_is_an_error():
    draws = torch.Generator()
    model = Network(lambda body, x: body(x + torch.randn(x.shape, generator=draws)))
    slimgrad.apply_dropit(model, "auto")
    with pytest.raises(RuntimeError, match=r'gave other values.*other_layers="lossless"'):
        hessian_times_vector(model)
    assert not torch.overrides._get_current_function_mode_stack()
    model(X).sum().backward()


@pytest.mark.parametrize("holder", ["an argument", "the model", "the input"])
def test_a_graph_with_no_backward_pass_is_freed_whoever_holds_it(holder):
    def around(body, x):
        y = body(X if holder == "an argument" else x * 2)
        if holder == "the input":
            return x.add_(y)
        (x if holder == "an argument" else body).kept = y
        return y

    slimgrad.apply_dropit(model := Network(around), "auto")
    given = type("Cache", (), {})() if holder == "an argument" else nn.Parameter(X.clone()) * 1
    memory = weakref.ref(model(given).untyped_storage())
    del model, given
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("name", ["Llama", "T5", "ViT"])
def test_leaves_that_only_serve_checkpointing_or_adapters_cost_nothing(name, caplog):
    def error(model):
        twin, gradients = copy.deepcopy(model), []
        slimgrad.apply_dropit(twin, "auto")
        for each in (model, twin):
            torch.manual_seed(0)
            each(**batch).loss.backward()
            gradients.append(flat(p.grad for p in each.parameters() if p.requires_grad))
        return distance(*gradients), sum(count_saved(twin, **batch).values())

    model, batch = SHAPES[name](small=True)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), model)
    _, before = error(copy.deepcopy(model))
    model.enable_input_require_grads()
    assert error(copy.deepcopy(model))[1] < 1.3 * before
    slimgrad.dropit.ancestry._announce.cache_clear()
    model.activation_checkpointing_enable()
    assert error(model)[0] > 0
    assert "requires a gradient" not in caplog.text


def test_a_pipeline_stage_is_rounded_though_its_input_is_a_leaf():
    def gradient(applied):
        torch.manual_seed(0)
        parts = [nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)) for _ in range(2)]
        if applied:
            slimgrad.apply_dropit(parts[1], "auto")
        stages = [PipelineStage(part, at, 2, X.device) for at, part in enumerate(parts)]
        ScheduleLoopedBFS(stages, 2, F.mse_loss).step(X, target=X)
        return parts[1][0].weight.grad

    with alone(X.device):
        assert 0.01 < distance(gradient(True), gradient(False)) < 0.15


def entropy(z):
    return torch.distributions.Categorical(logits=z.masked_fill(X > 0, -1e8)).entropy()


def contrastive(z):
    z = F.normalize(z, dim=-1)
    return F.cross_entropy(20 * z @ z.flip(0).T, torch.arange(128), reduction="none")


def ssim(z):
    def blur(y):
        return F.conv2d(y[None], nn.Parameter(torch.ones(1, 1, 3, 3) / 9, requires_grad=False))

    return blur(z * z) - blur(z) ** 2


LOSSES = {
    "SSIM": ssim,
    "with a learned variance": lambda z: z.pow(2) * nn.Parameter(torch.ones(64)).exp(),
    "entropy": entropy,
    "KL": lambda z: z.softmax(-1) * (z.log_softmax(-1) - (z + 0.01 * X).log_softmax(-1)),
    "squared error": lambda z: (z - X) ** 2,
    "a VAE's": lambda z: z.pow(2) + z.flip(0).exp() - z.flip(0),
    "cosine": lambda z: (F.normalize(z) * F.normalize(z + 0.01 * X)).sum(1),
    "contrastive": contrastive,
    "Barlow twins": lambda z: (F.batch_norm(z, None, None, training=True).T @ z).square(),
    "focal": lambda z: (1 - z.sigmoid()) ** 2 * z.sigmoid().log(),
    "a squashed policy's": lambda z: (1 - (z / 8).tanh().square()).log(),
    "of normed targets": lambda z: F.layer_norm(z, (64,)) * z,
    "a Gram matrix": lambda z: (z.view(2, 64, 64) @ z.view(2, 64, 64).mT).square(),
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_the_model_computes_is_exact(name, level):
    def use(model):
        model(x := nn.Parameter(X.clone())).sum().backward()
        return x.grad

    def loss_between_layers(x, w):
        return LOSSES[name](z := F.linear(x, w / 8)).sum() + F.linear(z, w).sum()

    stock, ours = both(use, level, partial(Calls, loss_between_layers))
    assert_same(ours["found"], stock["found"])
