"""The figures of discover, update and explain in docs/measurements.md."""
