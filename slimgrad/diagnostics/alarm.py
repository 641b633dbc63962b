"""Deciding from the gauge that training has left dense training's path."""

EVERY = 10  # Steps between two readings.
_PATIENCE = 5  # Low readings in a row.
_WITH_ADAM, _OTHERWISE = 0.6, 0.25


class Alarm:
    """Only with Adam does the gauge run the real optimizer. For others it has a stand-in, against
    which `progress` can be near 0 in a run that ends level with dense.
    """

    def __init__(self) -> None:
        self._low = 0

    def see(self, progress: float, alignment: float, likeness: float, adam: bool) -> bool:
        """Say whether to warn now. Where ranks pull apart, both figures read low by nature."""
        low = alignment < _OTHERWISE
        if adam:
            low = min(progress, alignment) < _WITH_ADAM * likeness**4
        self._low = self._low + 1 if low else 0
        return self._low == _PATIENCE
