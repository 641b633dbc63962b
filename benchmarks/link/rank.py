"""One rank: ``python -m benchmarks.link.rank ENGINE FILE TRIAL [ARGUMENT]``."""

import importlib
import json
import os
import sys
from pathlib import Path

from benchmarks.link import network


def main(module: str = "benchmarks.link.trials", node_size: int = 1) -> None:
    rank = int(os.environ.get("HOROVOD_RANK") or os.environ["RANK"])
    network.move_in(rank // node_size)
    # After the move, which starts the process again.
    from benchmarks.link.contenders import ENGINES

    name, file, trial, *arguments = sys.argv[1:]
    engine = ENGINES[name]()
    found = getattr(importlib.import_module(module), trial)(
        engine, rank, *map(json.loads, arguments)
    )
    engine.barrier()
    engine.close()
    if rank == 0:
        Path(file).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
