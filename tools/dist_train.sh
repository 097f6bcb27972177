#!/usr/bin/env bash
# Usage: [NNODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1 PORT=29500] dist_train.sh CONFIG PROCESSES [options of train.py]
set -euo pipefail
[ $# -ge 2 ] || { echo "Usage: $0 CONFIG PROCESSES [options of train.py]" >&2; exit 2; }
source "$(dirname "$0")/launch.sh"
# An interrupted run prints this, with --resume.
RCD_COMMAND=$("$PYTHON" -c 'import shlex, sys; print(shlex.join(sys.argv[1:]))' "${CLUSTER[@]}" "$0" "$@")
export RCD_COMMAND
launch "$2" train.py "$1" "${@:3}"
