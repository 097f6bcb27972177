#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/launch.sh"
launch "CONFIG CHECKPOINT PROCESSES [options of rcd test]" 3 test.py "$@"
