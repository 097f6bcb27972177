"""The quick form of benchmarks/kills.py."""

import pytest

from tests.engine.kills import CHECKPOINT, TRAINING, kill_and_resume


@pytest.mark.parametrize(
    ("command", "kills"),
    [("train", 2), ("fit", 3), *(pytest.param(name, 1, marks=pytest.mark.slow) for name in ("dist_train", "bench"))],
)
def test_a_killed_command_resumes_to_the_same_bytes(command, kills, photos, tmp_path):
    counts = kill_and_resume(command, photos, tmp_path, kills)
    assert (counts["identical"], counts[CHECKPOINT], counts[TRAINING]) == (kills, 1, min(kills - 1, 1))
