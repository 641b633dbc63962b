"""A model whose gradients show which of DropIT's settings are in force."""

import torch
from torch.nn import functional

from tests.compatibility.job import noise

ROWS, COLUMNS = 64, 128
SIZE = ROWS * COLUMNS
# All magnitudes differ, so that the kept entries do not depend on how ties are broken.
X = ((torch.arange(SIZE) * 1237 % SIZE + 1) / SIZE * noise((SIZE,), "x").sign()).view(ROWS, COLUMNS)


class Probe(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(COLUMNS, ROWS, bias=False)
        self.second = torch.nn.Linear(COLUMNS, ROWS, bias=False)
        self.relu, self.gelu = torch.nn.ReLU(), torch.nn.GELU()
        self.shift = torch.nn.Parameter(torch.zeros(ROWS, COLUMNS))

    def forward(self, x, scale=1.0):
        # Under a trace, a weight's gradient is the input that its layer kept.
        traces = self.first(x * scale).trace() + self.second(x * scale).trace()
        return traces + self.relu(x + self.shift).sum() + self.gelu(x + self.shift).sum()


def _observe(model):
    sizes = []

    def note(tensor):
        if not isinstance(tensor, torch.nn.Parameter):  # After ZeRO 3, Linear always saves it.
            sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(X)
    wanted = model.first.weight, model.second.weight, model.shift
    return torch.autograd.grad(loss, wanted), sizes


def assert_settings(model, drop=0.7, other_layers="lossless", values="exact", layers="both"):
    """`layers` names those that drop: first, second, both or neither."""
    (first, second, shift), sizes = _observe(model)
    kept = X * (X.abs() > 1 - round((1 - drop) * SIZE) / SIZE)
    kept = kept.bfloat16().float() if values == "bf16" else kept
    for name, gradient in (("first", first), ("second", second)):
        assert torch.equal(gradient, kept if layers in (name, "both") else X), name

    x = X.clone().requires_grad_()
    (exact,) = torch.autograd.grad(x.relu().sum() + functional.gelu(x).sum(), x)
    error = (shift - exact).abs().max()
    assert 1e-3 < error < 0.2 if other_layers == "quantize" else error < 1e-6
    if layers in ("both", "neither"):
        # In full, `keep` saves the tensors of ReLU and GELU, and `lossless` that of GELU.
        whole = {"keep": 2, "lossless": 1, "quantize": 0}[other_layers]
        whole += 2 if layers == "neither" else 0
        assert sizes.count(X.nbytes) == whole, sizes


def assert_stock(model):
    assert_settings(model, other_layers="keep", layers="neither")
