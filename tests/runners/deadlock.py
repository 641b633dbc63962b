"""Rank 1 skips a step alone, and goes to a collective: ``deadlock.py ENGINE``."""

import sys

from slimgrad.comm import watchdog
from tests.engines import ENGINES
from tests.habits.scripts import scripts

if __name__ == "__main__":
    watchdog._PERIOD = 0.2
    ranks = ENGINES[sys.argv[1]]()
    script = scripts(ranks)[0]("auto")
    script.train(range(3))
    script.backward(3)
    if ranks.rank != 1:
        script.step()
    script.collective()
