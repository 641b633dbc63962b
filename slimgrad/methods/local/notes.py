"""What a node tells the others beside a bucket's message, in one gather.

A note is a checksum of the shared weights and a flag of damage in int32, each piece's weight
decay in fp32, and a byte for each entry of a sample and for each row, padded to 4 bytes. A decay's
sign is set if the node has frozen that piece.
"""

from typing import NamedTuple

import numpy as np
import torch

_THIRDS, _ONE = 3, 210  # A row's byte counts thirds of an octave, and this one stands for 1.


class Notes(NamedTuple):
    """Those of all nodes."""

    weights_differ: bool
    damaged: bool
    decays: np.ndarray  # Their mean.
    trained: np.ndarray  # For each piece, 1 if any node has not frozen it, or else 0.
    agreement: float | None  # The squared norm of the mean step, if each has a norm of 1.
    rows: torch.Tensor  # By node.


def write_note(
    checksum: torch.Tensor,
    damaged: torch.Tensor,
    decays: torch.Tensor,
    sample: torch.Tensor,
    rows: torch.Tensor,
) -> torch.Tensor:
    """Whatever is not finite counts as zero."""
    device = checksum.device
    flags = torch.stack([checksum.int(), damaged.to(device).int()])
    if len(sample):
        sample = (sample * (127 / sample.abs().max())).nan_to_num(0, 0, 0).round()
    codes = (rows.log2() * _THIRDS + _ONE).nan_to_num(0, 0, 0).round().clamp(0, 255)
    padding = codes.new_zeros(-(len(sample) + len(rows)) % 4)
    parts = flags, decays, sample.to(torch.int8), codes.byte(), padding.byte()
    return torch.cat([part.to(device).view(torch.uint8) for part in parts])


def read_notes(joined: torch.Tensor, nodes: int, pieces: int, sampled: int, rows: int) -> Notes:
    first_row = 8 + 4 * pieces + sampled
    notes = joined.view(nodes, -1)
    host = np.array(notes[:, :first_row].tolist(), np.uint8)
    flags, decays, sample = (part.copy() for part in np.split(host, [8, 8 + 4 * pieces], 1))
    sums, damage = flags.view(np.int32).T
    codes = notes[:, first_row : first_row + rows].float()
    return Notes(
        len(set(sums)) > 1,
        bool(damage.any()),
        np.abs(decays.view(np.float32)).mean(0, np.float64),
        np.where(np.signbit(decays.view(np.float32)).all(0), 0.0, 1.0),
        _agreement(sample.view(np.int8).astype(np.float64)),
        ((codes - _ONE) / _THIRDS).exp2().where(codes > 0, 0),
    )


def _agreement(steps: np.ndarray) -> float | None:
    """There is none if a node has not stepped."""
    lengths = np.linalg.norm(steps, axis=1, keepdims=True)
    return float(np.square((steps / lengths).mean(0)).sum()) if lengths.all() else None
