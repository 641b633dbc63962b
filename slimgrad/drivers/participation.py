"""Who takes a step on local gradients, so that a rank that skips it alone can join the exchange.

After a reduction, each rank sends one number for each optimizer: that it has stepped it, or that
it has gone on without. Only a rank that has not stepped needs the answer before it can act.
"""

from collections.abc import Iterable

import torch

from slimgrad.comm.transport import Pending
from slimgrad.comm.watchdog import Watchdog
from slimgrad.drivers.driver import Context

# A rank that has stepped an optimizer sends its index.
UNKNOWN = -1  # It is about to step one that is not followed yet.
NOT_YET = -2  # It is in a forward pass. If all ranks are, they may still step afterwards.
SKIP_ALL = -3


def skip(optimizer: int) -> int:
    return -4 - optimizer


class Participation:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._watchdog: Watchdog | None = None
        self.have_disagreed = False  # In any step so far.
        self._rounds = 0
        self.open(())

    def open(self, optimizers: Iterable[int]) -> None:
        """Gradients are waiting for these."""
        self.pending = set(optimizers)  # Some rank may yet step them.
        self.unstepped = set(self.pending)  # Not all ranks have.
        self.is_needed = bool(self.pending)  # Whether this reduction has any words.
        self.anyone = False  # Whether any rank has stepped.
        self.is_unanimous = True  # Whether all have said the same so far.
        if self.pending and not self._watchdog and (channel := self._context.engine.side_channel):
            self._watchdog = Watchdog(channel, self._context.everyone)
        if self._watchdog:
            if self.pending:
                self._watchdog.start_counting()
            self._watchdog.expect(self.is_needed or self.have_disagreed)

    def close(self) -> None:
        """Forget the other ranks, with no word to them."""
        if self._watchdog:
            self._watchdog.stop()
        self._watchdog, self.have_disagreed, self._rounds = None, False, 0
        self.open(())

    @property
    def is_certain(self) -> bool:
        """Whether a rank that has stepped knows what all will exchange, with no answer."""
        # NCCL blocks the host while it connects for the first exchange.
        return len(self.pending - {UNKNOWN}) == 1 and self._rounds > 1

    def send(self, word: int) -> Pending[set[int]]:
        """Return a wait for the words of all ranks. They are not counted as traffic."""
        transport, self._rounds = self._context.everyone.transport, self._rounds + 1
        own = torch.full([1], word, dtype=torch.int32, device=self._context.device)
        arrival = transport.all_gather("steps", own.view(torch.uint8), [4] * transport.size)

        def wait() -> set[int]:
            with self._context.health.timing("wait"):
                if self._watchdog:
                    self._watchdog.wait(getattr(arrival, "is_ready", lambda: True))
                self._count(words := set(arrival().view(torch.int32).tolist()))
            return words

        return wait

    def _count(self, words: set[int]) -> None:
        stepped, alike = {word for word in words if word >= 0}, len(words) == 1
        self.anyone |= bool(stepped)
        self.is_unanimous &= alike
        if alike:
            self.unstepped -= stepped
        elif not self.have_disagreed:
            self._context.everyone.log.warning(
                "some ranks have skipped a step that others took, and have joined its "
                "exchange with nothing to add. What else the script ties to that decision differs "
                "by rank too. To avoid that, decide by the gradient's norm, which all ranks share."
            )
        self.have_disagreed |= not alike
        if stepped:
            self.pending -= stepped
        elif alike and max(words) < SKIP_ALL:
            self.pending -= {skip(*words)}
        elif words != {NOT_YET}:
            self.pending = set()
        if self._watchdog:
            self._watchdog.expect(bool(self.pending) or self.have_disagreed)
