"""Training and testing under MMEngine. Importing this package registers its loops and hooks with MMPretrain."""

from rcd_mm.engine import cached_dataset, one_step_loops, optim, rcd_loop, staged_loop  # noqa: F401
from rcd_mm.engine.hooks import calibration, checkpoints, json_logs, results, visualization  # noqa: F401
