"""Times `rcd --help` and `rcd --version` against `python -c "import numpy"`, each as a whole process."""

import argparse
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from statistics import median

from rcd_runtime.utils.tabular import markdown_table

TARGET = 3
"""A command may take at most this many times as long as the reference."""
REFERENCE = 'python -c "import numpy"'
RCD = Path(sysconfig.get_path("scripts"), "rcd")
COMMANDS = {
    "rcd --help": [RCD, "--help"],
    "rcd --version": [RCD, "--version"],
    REFERENCE: [sys.executable, "-c", "import numpy"],
}


def one_round(backwards: bool) -> dict[str, float]:
    """The seconds that each command takes."""
    times = {}
    for name in reversed(COMMANDS) if backwards else COMMANDS:
        start = time.perf_counter()
        subprocess.run(COMMANDS[name], check=True, stdout=subprocess.DEVNULL)
        times[name] = time.perf_counter() - start
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    one_round(backwards=False)  # This round only warms the file cache.
    rounds = [one_round(backwards=number % 2 == 1) for number in range(args.rounds)]
    rows = []
    for name in COMMANDS:
        seconds = median(times[name] for times in rounds)
        ratios = [times[name] / times[REFERENCE] for times in rounds]
        rows.append([f"`{name}`", f"{seconds:.3f}", f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"])
    print(markdown_table(["Command", "Seconds", f"Median ratio (target: at most {TARGET})", "Range"], rows))


if __name__ == "__main__":
    main()
