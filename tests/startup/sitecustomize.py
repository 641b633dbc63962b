"""Runs first in each process that a test starts. Collecting takes a fifth of torch's import."""

import gc

gc.set_threshold(100_000)
