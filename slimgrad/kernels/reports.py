"""What kernels find in the messages that they receive. It stays on the device until it is asked.

A report is two int32: the bits of the largest magnitude that has arrived, and whether a message
was damaged. Both only ever rise.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

PEAK, DAMAGED = range(2)
_SHEET = 256  # Reports that are cleared by one launch.


class Finding(NamedTuple):
    peak: float  # It is not finite if any number was not.
    damaged: bool


def blank(device: torch.device) -> torch.Tensor:
    return torch.zeros(2, dtype=torch.int32, device=device)


def read(reports: torch.Tensor) -> list[Finding]:
    """Wait for the device, and return what each row says."""
    rows = np.array(reports.view(-1, 2).tolist(), np.int32).reshape(-1, 2)
    return list(
        map(Finding, rows[:, PEAK].view(np.float32).tolist(), (rows[:, DAMAGED] > 0).tolist())
    )


def note(report: torch.Tensor, numbers: torch.Tensor) -> None:
    """Report numbers that have arrived as they are."""
    if numbers.numel():
        keys = torch.stack(numbers.aminmax()).float().view(torch.int32) & 0x7FFFFFFF
        report[PEAK].clamp_(min=keys.amax())


class Reports:
    """Reports by name, which are all read in one wait for each device."""

    def __init__(self) -> None:
        self._sheets: dict[torch.device, list[torch.Tensor]] = {}
        self._taken: dict[torch.device, dict[str, torch.Tensor]] = {}

    def named(self, name: str, device: torch.device) -> torch.Tensor:
        taken, sheets = self._taken.setdefault(device, {}), self._sheets.setdefault(device, [])
        if name not in taken:
            if len(taken) % _SHEET == 0:
                sheets.append(torch.zeros(_SHEET, 2, dtype=torch.int32, device=device))
            taken[name] = sheets[-1][len(taken) % _SHEET]
        return taken[name]

    def read(self) -> dict[str, Finding]:
        found: dict[str, Finding] = {}
        for device, taken in self._taken.items():
            found.update(zip(taken, read(self._rows(device)), strict=True))
        return found

    def damaged(self, device: torch.device) -> torch.Tensor:
        """Return 1 or 0, with no wait."""
        flags = [self._rows(each)[:, DAMAGED].amax().to(device) for each in self._sheets]
        return reduce(torch.maximum, flags) if flags else blank(device)[DAMAGED]

    def clear(self) -> None:
        self._sheets, self._taken = {}, {}

    def _rows(self, device: torch.device) -> torch.Tensor:
        sheets = self._sheets[device]
        return (torch.cat(sheets) if sheets[1:] else sheets[0])[: len(self._taken[device])]
