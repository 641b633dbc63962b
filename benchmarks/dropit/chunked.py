"""The peer for the head: a linear layer and its cross-entropy, in chunks of tokens.

As in Liger's fused linear cross-entropy, the forward pass computes the gradients too, so no product
is made twice. The model then returns no logits.
"""

from types import MethodType

import torch
from torch import nn
from torch.nn import functional as F
from transformers.modeling_outputs import CausalLMOutput

_CHUNKS = 16


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, labels):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        of_x, of_weight = torch.empty_like(x), torch.zeros_like(weight, dtype=dtype)
        narrow, count, loss = weight.to(dtype), (labels >= 0).sum(), 0
        parts = (each.chunk(_CHUNKS) for each in (x.to(dtype), labels[:, None], of_x))
        for rows, words, of_rows in zip(*parts, strict=True):
            shares, words = (words >= 0) / count, words.clamp(min=0)
            log_chances = (rows @ narrow.T).log_softmax(1, dtype=torch.float32)
            loss -= (log_chances.gather(1, words) * shares).sum()
            gradient = log_chances.exp_().mul_(shares).scatter_add_(1, words, -shares).to(dtype)
            of_rows.copy_(gradient @ narrow)
            of_weight.addmm_(gradient.T, rows)
            del log_chances, gradient
        ctx.gradients = [of_x, of_weight]
        return loss

    @staticmethod
    def backward(ctx, gradient):
        return ctx.gradients.pop(0).mul_(gradient), ctx.gradients.pop().mul_(gradient), None


def _forward(model, input_ids, labels):
    if model.config.is_encoder_decoder:
        context = model.encoder(input_ids).last_hidden_state
        x = model.decoder(model._shift_right(labels), encoder_hidden_states=context)[0]
        x = x * model.model_dim**-0.5
    else:
        x, labels = model.base_model(input_ids)[0], F.pad(labels[:, 1:], (0, 1), value=-100)
    given = x.flatten(0, 1), model.lm_head.weight, labels.flatten()
    return CausalLMOutput(loss=_LinearCrossEntropy.apply(*given))


def chunk_loss(model: nn.Module) -> None:
    """A classifier stays as it is, since its logits are small."""
    if hasattr(model, "lm_head"):
        model.forward = MethodType(_forward, model)
