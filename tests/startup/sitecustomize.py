"""Runs first in each process that a test starts.

Collecting takes a fifth of torch's import, and as long again while the process ends.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
