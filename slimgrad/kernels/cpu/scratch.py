"""Working memory that each thread keeps."""

import threading

import numpy as np

MOST_KEPT = 1 << 20  # Entries, for each use.
_kept = threading.local()


def scratch(use: str, size: int) -> np.ndarray:
    """Fresh memory would cost a page fault for every few hundred entries, more than their work."""
    memory = getattr(_kept, use, None)
    if memory is None or len(memory) < size:
        memory = np.empty(size, np.int32)
        if size <= MOST_KEPT:
            setattr(_kept, use, memory)
    return memory
