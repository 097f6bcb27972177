"""The script that `mim test rcd_mm` runs."""

import sys

from rcd_runtime.cli import main

sys.exit(main(command="test"))
