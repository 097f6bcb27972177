import sys

from rcd_mm_commands import COMMANDS
from rcd_runtime.cli import main

if __name__ == "__main__":
    sys.exit(main(added=COMMANDS))
