"""The runner: ``torchrun ... -m slimgrad --compression SPEC script.py args...``."""

from slimgrad.runners.command import run
from slimgrad.runners.torchrun import RUNNER

if __name__ == "__main__":
    run(RUNNER)
