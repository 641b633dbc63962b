"""Catching a rank that has skipped one of the script's collectives together with its step.

Its next collective would meet the one that it skipped, and hang or mix their data. So once ranks
have disagreed on a step, they compare how many they have started before the engine starts one.
"""

from collections.abc import Callable

from slimgrad.comm.ballot import Ballot
from slimgrad.comm.rounds import Rounds

_HERE, _ELSEWHERE, _GONE = range(3)
_BEAT = 2.0  # Seconds between the votes of a thread, whose script may be blocked.

_MISMATCH = (
    "some ranks have started a collective that others have passed over, so the job would hang. "
    "Each rank sees its own gradient, and they have disagreed on skipping a step. If the script "
    "skips by the gradient's norm, all-reduce that norm first. Or use the spec topk, under which "
    "all ranks see the same gradient."
)


class Muster(Rounds):
    """`started` counts this rank's collectives since the last reduction."""

    LAST = _GONE

    def __init__(self, ballot: Ballot, started: Callable[[], int]) -> None:
        super().__init__(ballot)
        self._started = started
        self._called = self._open = False
        self._known = False  # Whether every rank has heard of it by its next forward pass.

    @property
    def is_open(self) -> bool:
        return self._open

    def call(self, known: bool) -> None:
        """Ranks have disagreed. They muster from now on."""
        if not self._called:
            self._known = known
            self._called = self._open = True
            self.stand_in()

    def after_reduction(self) -> None:
        self._open = self._known = self._called
        self.stand_in()

    def before_forward(self) -> None:
        if self._known:
            self._meet()
            self.stand_in()

    def before_reduction(self) -> None:
        self._meet()
        self._open = False

    def abandon(self) -> None:
        self.stand_down()
        self._open = False

    def _meet(self) -> None:
        self._take_over()
        while self._open and any(vote % 3 != _HERE for vote in self._vote(self._say(_HERE))):
            pass

    def _say(self, where: int) -> int:
        return 3 * self._started() + where

    def _proxy_vote(self, idle: float) -> int | None:
        return self._say(_ELSEWHERE) if idle > _BEAT else None

    def _count(self, votes: list[int]) -> None:
        if _GONE in votes:  # The engine's own error follows.
            self._called = self._open = False
        elif any(vote % 3 == _HERE and vote // 3 < max(votes) // 3 for vote in votes):
            self._called = self._open = False
            raise RuntimeError(_MISMATCH)
