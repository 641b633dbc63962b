"""The few figures that say whether a run is healthy, over its latest steps."""

import math
import time
from collections.abc import Mapping

Figures = dict[str, float]


class Window:
    """It is given `stats()`, whose counts only grow."""

    def __init__(self, stats: Mapping[str, float]) -> None:
        self._began, self._before = time.monotonic(), dict(stats)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def figures(self, stats: Mapping[str, float]) -> Figures:
        """Return those that are known. Local steps may have sent nothing in a short window."""
        dense, sent, waited = (
            stats[key] - self._before[key] for key in ("dense_bytes", "bytes_sent", "wait_seconds")
        )
        found = {
            "saving": dense / sent if sent > 0 else math.nan,
            "wait_share": min(waited / self.seconds, 1.0),  # A GPU's waits are counted late.
            "progress": stats["progress"],
            "alignment": stats["alignment"],
        }
        return {key: value for key, value in found.items() if math.isfinite(value)}
