#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/launch.sh"
launch "PLAN PROCESSES [options of rcd bench]" 2 bench.py "$@"
