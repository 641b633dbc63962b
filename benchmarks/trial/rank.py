"""One rank of two hosts: ``python -m benchmarks.trial.rank ENGINE FILE TRIAL ARGUMENT...``."""

import os

from benchmarks.link.rank import main

if __name__ == "__main__":
    ranks = int(os.environ.get("HOROVOD_SIZE") or os.environ["WORLD_SIZE"])
    main("benchmarks.trial.trials", node_size=ranks // 2)
