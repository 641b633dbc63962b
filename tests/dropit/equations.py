"""DropIT as its paper writes it, on dense tensors."""

import copy

import torch
from torch import nn

from slimgrad.dropit import report
from tests.models import seeded


def thinned(x, drop):
    flat = x.detach().flatten()
    order = flat.abs().argsort(descending=True, stable=True)
    kept = order[: max(1, round((1 - drop) * len(flat)))]
    return torch.zeros_like(flat).index_copy(0, kept, flat[kept]).view(x.shape)


def backward(model, x, run=None):
    """Return the output and every gradient, for a fixed gradient of the output."""
    torch.manual_seed(0)
    model.zero_grad()
    x = nn.Parameter(x.detach().clone(), x.is_floating_point())  # It stands for earlier layers.
    y = (model if run is None else run)(x * 1)
    y.backward(torch.randn(y.shape, generator=seeded(7)).to(y))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": y.detach(), "input": x.grad, **copy.deepcopy(gradients)}


def loss_and_gradients(model, batch, run=None, autocast=False):
    """For a Hugging Face model. The gradients come as one vector."""
    torch.manual_seed(0)
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = (model if run is None else run)(**batch).loss
    loss.backward()
    return loss.detach(), torch.cat([p.grad.flatten().float() for p in model.parameters()])


def distance(found, wanted):
    return (found - wanted).norm() / wanted.norm()


def expected(model, x, drop, layers, run=None):
    """Stock results, but for each named layer's weight the gradient from its thinned input."""
    calls, hooks = [], []

    def note(name, layer, args, output):
        calls.append(
            call := [name, layer, thinned(args[0], drop), torch.is_autocast_enabled(x.device.type)]
        )
        output.register_hook(lambda gradient: call.append(gradient.clone()))

    for name in layers:
        layer = model.get_submodule(name)
        hooks.append(layer.register_forward_hook(lambda *call, name=name: note(name, *call)))
    results = backward(model, x, run)
    for hook in hooks:
        hook.remove()
    thin = {}
    for name, layer, kept, autocast, gradient in calls:
        with torch.autocast(x.device.type, enabled=autocast):
            y = layer(kept)
        key = f"{name}.weight".lstrip(".")
        thin[key] = thin.get(key, 0) + torch.autograd.grad(y, layer.weight, gradient)[0]
    return results | thin


def count_saved(model, *inputs, **keywords):
    return report.count_saved(model, lambda: model(*inputs, **keywords))
