"""The runner: ``python -m hvd_compress --compression SPEC script.py args...``."""

from hvd_compress.runner import RUNNER
from slimgrad.runners.command import run

if __name__ == "__main__":
    run(RUNNER)
