"""Does RCD work? `python -m benchmarks.study --help` lists the steps; docs/results.md has the answers."""
