"""What ranks tell each other of a reduction: whether it can be used."""

from enum import IntEnum
from functools import cached_property

import torch

from slimgrad.comm.transport import Transport
from slimgrad.errors import MessageError
from slimgrad.kernels.readback import Readback


class Verdict(IntEnum):
    """Of several, the highest counts. On a device it is a tensor of one uint8."""

    FINE = 0
    NOT_FINITE = 1
    DAMAGED = 2

    def as_tensor(self) -> torch.Tensor:
        return torch.tensor([self], dtype=torch.uint8, device="cpu")

    def raise_if_damaged(self) -> None:
        if self is Verdict.DAMAGED:
            raise MessageError(
                "a rank has received a damaged message, and has left it out: its checksum, count "
                "or indices were wrong. Check that all ranks run the same release of slimgrad, and "
                "then the network and memory. Resume from the last checkpoint."
            )


def worst(transport: Transport, name: str, own: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Tell the transport's ranks, and return the worst that any has told."""
    own = own.to(device, non_blocking=True)
    return transport.all_gather(name, own, [1] * transport.size)().amax(0, keepdim=True)


def raise_if_any_damaged(transport: Transport, name: str, damaged: torch.Tensor) -> None:
    """Each rank gives 1 or 0, on the device that it sends from. All raise, or none does."""
    own = (damaged * Verdict.DAMAGED).byte().view(1)
    Verdict(*worst(transport, name, own, own.device).tolist()).raise_if_damaged()


class Outstanding:
    """A verdict that the device is still to reach. Until it is read, the step counts as fine."""

    def __init__(self, verdict: torch.Tensor) -> None:
        self.halt = (verdict == Verdict.NOT_FINITE).int()  # For `kernels.halting`.
        self._readback = Readback(verdict)
        self._taken = False

    def take(self) -> Verdict | None:
        """Return it, the first time."""
        taken, self._taken = self._taken, True
        return None if taken else self.verdict

    @cached_property
    def verdict(self) -> Verdict:
        """It waits for the end of backward, and for nothing that was queued later."""
        return Verdict(*self._readback.get())
