"""Undoing an optimizer's scaling of each gradient by its own rank's history.

Under Adam, ranks with unlike data would vote instead of averaging. A tensor's gain is
``sqrt(this rank's second moment / the mean of that over the ranks)``. Where the optimizer keeps no
second moment for each entry, the square of the latest gradient stands in.
"""

from collections.abc import Iterator, Sequence

import torch

from slimgrad.comm.transport import Pending, Transport
from slimgrad.kernels.norms import norms
from slimgrad.kernels.readback import Readback
from slimgrad.layout.buckets import Parameter
from slimgrad.layout.shards import Shard
from slimgrad.optimizer.ensemble import Optimizers, held_by
from slimgrad.optimizer.families import Family, family_of

_SECOND_MOMENTS = "exp_avg_sq", "square_avg"  # Adam's name, and RMSprop's.
_LEAST = 1e-3  # A residual is divided by its gain.


def measure_gains(
    optimizers: Optimizers, transport: Transport, parameters: Sequence[Parameter]
) -> Pending[Pending[dict[str, float]]]:
    """Give the gains that are not 1, by name: wait for the other ranks, and then for the device."""
    device, nothing = parameters[0].weights.device, parameters[0].weights.new_empty(0)
    own = norms(
        [nothing if m is None else m for m in _squares(optimizers, parameters)], 1, device
    ).float()
    total = transport.all_reduce("gain", own.clone())

    def wait() -> Pending[dict[str, float]]:
        gains = (own / total() * transport.size).sqrt()
        # With no second moment, or one that is not finite, there is nothing to correct.
        read = Readback(gains.clamp(min=_LEAST).where(gains > 0, 1.0))
        return lambda: {p.name: g for p, g in zip(parameters, read.get(), strict=True) if g != 1}

    return wait


def _squares(
    optimizers: Optimizers, parameters: Sequence[Parameter]
) -> Iterator[torch.Tensor | None]:
    """Give each parameter's squared gradient, as a running mean if there is one, or their sum."""
    moments = {
        held: state[key]
        for held, state in optimizers.state.items()
        for key in _SECOND_MOMENTS
        # torchao's quantized tensors cannot be summed.
        if isinstance(state, dict) and key in state and not hasattr(state[key], "codes")
    }
    gradients = {
        held: held.grad
        for member in optimizers.members
        if family_of(member) in (Family.ADAPTIVE, Family.SCALING)
        for held in held_by(member)
        if held not in moments and held.grad is not None and not held.grad.is_sparse
    }
    pairs = zip(_parts(moments, parameters), _parts(gradients, parameters), strict=True)
    for moment, gradient in pairs:
        yield moment if gradient is None else gradient.float().square().sum()


def _parts(
    tensors: dict[torch.Tensor, torch.Tensor], parameters: Sequence[Parameter]
) -> Iterator[torch.Tensor | None]:
    """Give each parameter's part of `tensors`, which are keyed by what the optimizer holds."""
    masters = tensors if any(p.model is not None for p in parameters) else ()
    by_storage = {held.untyped_storage().data_ptr(): held for held in masters}
    for parameter in parameters:
        weights = parameter.weights
        if isinstance(parameter, Shard):
            yield parameter.cut(tensors[parameter.held]) if parameter.held in tensors else None
        elif parameter.model is None:
            yield tensors.get(weights)
        elif (master := by_storage.get(weights.untyped_storage().data_ptr())) is None:
            yield None
        else:  # One flat master copy may hold many parameters.
            start = int(weights.storage_offset() - master.storage_offset())
            yield tensors[master].reshape(-1)[start : start + weights.numel()]
