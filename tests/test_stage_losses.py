"""The benchmarks' table of each stage's losses."""

import math

from benchmarks.stage_losses import train_and_print_stages
from tests.tiny import tiny_config


def test_each_stage_has_a_row_and_me_stays_between_its_bounds(photos, tmp_path, capsys):
    options = {"train_cfg.epochs": 3, "train_cfg.warmup_epochs": 1, "model.head.num_reserved": 5}
    train_and_print_stages(tiny_config(photos, tmp_path, frozen=True, options=options))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| `")]
    rows = {name: cells for name, *cells in (line.strip("| ").replace("`", "").split(" | ") for line in lines)}
    steps = [f"step{step}/{stage}" for step in (1, 2) for stage in ("counterfactual", "deconfound")]
    assert list(rows) == ["plain", *steps]
    # ME is minus the entropy of 3 known and 5 reserved classes.
    assert all(round(-math.log(8), 2) <= float(loss) < 0 for loss in rows["step1/counterfactual"][1:])
