#!/usr/bin/env bash
# Trains train.py on two local ranks with compressed gradients, setting up first if need be.
# Usage: run.sh [SPEC [arguments of train.py]]
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"$root/scripts/setup"
export PATH="$root/.venv/bin:$PATH"

exec horovodrun -np 2 -H 127.0.0.1:2 --gloo --network-interface lo \
    python -m hvd_compress --compression "${1:-auto}" \
    "$root/examples/horovod/train.py" "${@:2}"
