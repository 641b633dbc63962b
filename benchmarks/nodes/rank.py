"""One rank: ``python -m benchmarks.nodes.rank ENGINE FILE TRIAL ARGUMENT...``."""

from benchmarks.link.rank import main

if __name__ == "__main__":
    main("benchmarks.nodes.trials", node_size=2)
