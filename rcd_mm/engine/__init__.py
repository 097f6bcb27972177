"""Loops, hooks and the saved model. Importing this package registers them with MMPretrain."""

from rcd_mm.engine import calibration, checkpoints, optim, rcd_loop, staged_loop, testing

__all__ = ["calibration", "checkpoints", "optim", "rcd_loop", "staged_loop", "testing"]
