"""The small form of `python -m benchmarks.gpu`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import estimated_gib
from rcd_mm.apis.configs import load_config


def test_it_runs_every_check_and_prints_a_table():
    command = [sys.executable, "-m", "benchmarks.gpu", "--small"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert len(re.findall(r"\d+ of 20 right", done.stdout)) == 3
    assert len(re.findall(r"\| \d+\.\d\dx, for a target of", done.stdout)) >= 3
    assert "| done |" in done.stdout


@pytest.mark.skipif(torch.__version__ < "2.3", reason="needs storages that keep their identity")
def test_the_flagship_is_estimated_to_leave_half_of_a_card_of_16_gb_free():
    cfg = load_config("rcd/swinb_aircraft")
    weights_gradients_and_momentum = 3 * 4 * 86.7e6 / 2**30
    assert weights_gradients_and_momentum < estimated_gib(cfg, cfg.train_dataloader.batch_size) < 8
