#!/usr/bin/env bash
# Trains train.py on two local ranks with compressed gradients, setting up first if need be.
# Usage: run.sh [CONFIG.json [arguments of train.py]]
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
"$here/../../scripts/setup"
export PATH="$here/../../.venv/bin:$PATH" OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo

exec deepspeed --num_accelerators 2 --master_port "${MASTER_PORT:-29500}" --module ds_plugins \
    "$here/train.py" --deepspeed_config "${1:-$here/stage0_auto.json}" "${@:2}"
