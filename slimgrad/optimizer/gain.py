"""Undoing an optimizer's scaling of each gradient by its own rank's history.

Under Adam, ranks with unlike data would vote instead of averaging. A tensor's gain is
``sqrt(this rank's second moment / the mean of that over the ranks)``. Where the optimizer keeps no
second moment for each entry, the square of the latest gradient stands in.
"""

from collections.abc import Sequence

from slimgrad.comm.transport import Pending, Transport
from slimgrad.kernels.norms import norms
from slimgrad.kernels.readback import Readback
from slimgrad.layout.buckets import Parameter
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.moments import squares

_LEAST = 1e-3  # A residual is divided by its gain.


def measure_gains(
    optimizers: Optimizers, transport: Transport, parameters: Sequence[Parameter]
) -> Pending[Pending[dict[str, float]]]:
    """Give the gains that are not 1, by name: wait for the other ranks, and then for the device."""
    device, nothing = parameters[0].weights.device, parameters[0].weights.new_empty(0)
    own = norms(
        [nothing if m is None else m for m in squares(optimizers, parameters)], 1, device
    ).float()
    total = transport.all_reduce("gain", own.clone())

    def wait() -> Pending[dict[str, float]]:
        gains = (own / total() * transport.size).sqrt()
        # With no second moment, or one that is not finite, there is nothing to correct.
        read = Readback(gains.clamp(min=_LEAST).where(gains > 0, 1.0))
        return lambda: {p.name: g for p, g in zip(parameters, read.get(), strict=True) if g != 1}

    return wait
