"""Deciding from the gauge that training has left dense training's path.

Only with Adam does the gauge run the real optimizer. For others it has a stand-in, against which
both figures can be near 0 in a run that ends level with dense.
"""

EVERY = 10  # Steps between two readings.
_PATIENCE = 5  # Low readings in a row.
_LOW = 0.6


class Alarm:
    def __init__(self) -> None:
        self._low = 0

    def see(self, progress: float, alignment: float, likeness: float) -> bool:
        """Say whether to warn now. Where ranks pull apart, both figures read low by nature."""
        self._low = self._low + 1 if min(progress, alignment) < _LOW * likeness**4 else 0
        return self._low == _PATIENCE
