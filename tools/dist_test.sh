#!/usr/bin/env bash
# Usage: [NNODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1 PORT=29500] dist_test.sh CONFIG CHECKPOINT PROCESSES [options]
set -euo pipefail
[ $# -ge 3 ] || { echo "Usage: $0 CONFIG CHECKPOINT PROCESSES [options of test.py]" >&2; exit 2; }
source "$(dirname "$0")/launch.sh"
launch "$3" test.py "$1" "$2" "${@:4}"
