"""Finding out who steps, when each rank has a gradient of its own to decide by.

After a reduction, ranks vote until every optimizer is settled. One that steps names its optimizer.
One that goes on without a step passes, and joins the others' exchange with nothing to add. If it
is blocked elsewhere, a thread votes it absent, and the others keep their update for the next step.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator

from slimgrad.comm.ballot import Ballot
from slimgrad.comm.rounds import Rounds
from slimgrad.drivers.muster import Muster
from slimgrad.patching import Undo

log = logging.getLogger("slimgrad")

# STRANGER is an optimizer that is not followed yet, and GONE a rank whose script has ended.
PASS, ABSENT, DONE, STRANGER, GONE = -1, -2, -3, -4, -5

# Above these, a vote says how many collectives its rank has started since the reduction.
_BITS = 16

# Seconds before a rank is absent: at first, and once the script is known to part this way.
_PATIENCE, _PATIENCE_AFTER = 10.0, 0.5


class RollCall(Rounds):
    LAST = GONE

    def __init__(self, ballots: Callable[[str], Ballot], warns: bool) -> None:
        super().__init__(ballots("roll"))
        self.muster = Muster(ballots("muster"), self._started)
        self._warns = warns
        self.anyone = False  # Whether some rank has stepped since the reduction.
        self.waiting: set[int] = set()
        self._together: set[int] = set()  # Optimizers that all ranks stepped at once.
        self._deferred: set[int] = set()
        self._passed = self._parted = self._absence = False
        # On a GPU the reduction is only queued, and a late rank may hold up this one's script.
        self.is_reduced: Callable[[], bool] = lambda: True
        self._opened = self._held_up = self._gap = 0.0
        self._patience, self._has_skipped = _PATIENCE, False
        self._position = 0
        self._unshield: Undo | None = None

    @property
    def is_open(self) -> bool:
        return bool(self.waiting)

    @property
    def is_settled(self) -> bool:
        """Whether all ranks have stepped alike, and no step is outstanding."""
        return not (self.waiting or self._parted)

    def open(self, optimizers: Iterable[int]) -> None:
        self.anyone = self._passed = self._parted = self._absence = False
        self._deferred, self._opened = set(), time.monotonic()
        self._position = self._ballot.position()
        self._unshield = self._unshield or self._ballot.shield()
        self.muster.after_reduction()
        self.expect(optimizers)
        self.stand_in()

    def expect(self, optimizers: Iterable[int]) -> None:
        self.waiting, self._together = set(optimizers), set()

    def arrive(self, optimizer: int) -> bool:
        """This rank is about to step. Say whether that is to be exchanged or deferred at all."""
        self.stand_down()
        self._gap = time.monotonic() - self._opened
        return optimizer not in self._deferred

    def greet(self) -> bool:
        """Say whether all ranks are about to step an optimizer that is new to them."""
        self._take_over()
        return self.is_open and set(self._vote(STRANGER)) == {STRANGER}

    def report(self, optimizer: int) -> set[int]:
        """This rank has stepped. Return the optimizers to exchange, or none to defer its update."""
        self._take_over()
        joint = self._together & {optimizer}  # A second step on the same gradients needs no vote.
        if optimizer in self.waiting - {STRANGER}:
            joint = _joint(self._vote(optimizer))
        if optimizer not in self._together:
            self._deferred.add(optimizer)
        return joint

    def skip(self, optimizer: int | None = None) -> Iterator[set[int]]:
        """Go on without a step of one optimizer, or of any. Give each exchange to join."""
        while not self._passed:
            self._take_over()
            if not (self.waiting - {STRANGER} if optimizer is None else self.waiting & {optimizer}):
                return
            votes = self._vote(PASS)
            self._passed = max(votes) < 0  # Once is enough: the others may be far away.
            if joint := _joint(votes):
                yield joint

    def move_on(self) -> None:
        """Call it when the script gets control back."""
        if self.is_open:
            self.stand_in()
        elif not self._absence:
            self._lower_shield()

    def close(self) -> None:
        """The next reduction begins. Steps that others have yet to report are deferred."""
        self._take_over()
        if self.is_open:
            self._vote(DONE)
        self.muster.before_reduction()
        self._lower_shield()

    def abandon(self) -> None:
        self.stand_down()
        self.waiting, self._ticket, self._failure = set(), None, None
        self._lower_shield()

    def leave(self) -> None:
        super().leave()
        self.muster.leave()

    def _started(self) -> int:
        return self._ballot.position() - self._position

    def _proxy_vote(self, idle: float) -> int | None:
        if not self.is_reduced():
            self._held_up = time.monotonic()
        idle = min(idle, time.monotonic() - self._held_up)
        return ABSENT if idle > max(self._patience, 4 * self._gap) else None

    def _vote(self, vote: int) -> list[int]:
        return _read(super()._vote(vote + (self._started() % 1024 << _BITS)))

    def _count(self, votes: list[int]) -> None:
        votes = _read(votes)
        stepped, over = {vote for vote in votes if vote >= 0}, DONE in votes or GONE in votes
        self.anyone |= bool(stepped) or STRANGER in votes
        self._absence |= ABSENT in votes or over
        if len(set(votes)) == 1:
            self._together |= stepped
        else:
            self._parted = True
            if GONE not in votes:  # A rank that has passed before may be in its forward pass.
                self.muster.call(known=not self._passed and max(votes) >= PASS)
        self.waiting = set() if over else self.waiting - stepped
        if stepped and {PASS, DONE} & set(votes) and self._warns and not self._has_skipped:
            self._has_skipped = True
            log.warning(
                "warning: some ranks have skipped a step that others took, since each sees its own "
                "gradient. That is safe unless the script skips a collective with it, as by "
                "`continue`. If it does, have the ranks agree on skipping, or use topk."
            )
        if stepped and ABSENT in votes:
            if self._warns and self._patience != _PATIENCE_AFTER:
                log.warning(
                    "warning: a rank did not come to optimizer.step() when the others did, so "
                    "their update goes with the next one. To spare them the wait, call "
                    "optimizer.zero_grad() right after skipping a step."
                )
            self._patience = _PATIENCE_AFTER

    def _lower_shield(self) -> None:
        if self._unshield and not self.muster.is_open:
            self._unshield()
            self._unshield = None


def _read(cast: list[int]) -> list[int]:
    """A rank that has started a collective ahead of the others' exchange is as good as absent."""
    pairs = [divmod(each - GONE, 1 << _BITS) for each in cast]
    votes = [vote + GONE for _, vote in pairs]
    ahead = len(set(votes)) > 1 and len({started for started, _ in pairs}) > 1
    return votes + [ABSENT] * ahead


def _joint(votes: list[int]) -> set[int]:
    """An exchange needs the script's own thread on every rank."""
    return {vote for vote in votes if vote >= 0} if min(votes) >= PASS else set()
