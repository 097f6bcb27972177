#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/launch.sh"
launch "CONFIG PROCESSES [options of rcd train]" 2 train.py "$@"
