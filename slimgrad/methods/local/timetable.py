"""In which steps messages leave, are answered and land. It depends on the count of steps alone."""

from typing import NamedTuple

_AT_FIRST = 2  # The period in the ramp.
_ROWS_EVERY = 20  # Steps, or three periods if those are longer.


class Timetable(NamedTuple):
    """In the first `ramp` steps the loss falls fast, and a late update would overshoot. So the
    period is short then, and there is no delay.

    A lane's turn is how many steps before the end of a period it leaves.
    """

    period: int
    delay: int
    ramp: int

    def period_at(self, step: int) -> int:
        return min(self.period, _AT_FIRST) if step < self.ramp else self.period

    def leaves(self, turn: int, step: int) -> bool:
        return (step + 1 + turn) % self.period_at(step) == 0

    def sent_at(self, step: int, hops: int) -> int | None:
        """Return the step whose messages have crossed the link so many times by this one."""
        if step < self.ramp:
            return step
        return sent if (sent := step - hops * self.delay) >= self.ramp else None

    def shares_rows(self, step: int) -> bool:
        """They do so after 2, 4, 8 and 16 steps too, while second moments change the fastest."""
        period = self.period_at(step)
        now, before, every = step + 1, max(step + 1 - period, 1), max(_ROWS_EVERY, 3 * period)
        if now < every:
            return now.bit_length() > before.bit_length()
        return now // every > before // every
