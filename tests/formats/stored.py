"""Comparing today's files with those in a stored workspace."""

import json
from pathlib import Path

import pytest

from tests.apis.commands import csv_rows, rcd

ANSWERING_MODEL = {1: "finished_training", 2: "kernel"}
"""By format, the model behind `answers.*`, `results/` and `plain.onnx`."""

only_format_2 = pytest.mark.parametrize("version", [2], ids=["format_2"])


def read_json(*parts):
    return json.loads(Path(*parts).read_text(encoding="utf-8"))


def assert_same_rows(path, stored, without=()):
    """Every stored column is there and says the same, with numbers to rounding. New columns may follow."""
    expected, found = csv_rows(stored), csv_rows(path)
    assert expected
    assert list(found[0])[: len(expected[0])] == list(expected[0])
    for then, now in zip(expected, found, strict=True):
        for column in then.keys() - set(without):
            if column in ("score", "threshold", "confidence") and then[column]:
                assert float(now[column]) == pytest.approx(float(then[column]), abs=1e-3), (column, then)
            else:
                assert now[column] == then[column], (column, then)


def assert_answers_as(model, name, without=()):
    rcd("predict", model, "photos/test", "--out", "today.csv")
    assert_same_rows("today.csv", f"expected/{name}.csv", without)
    Path("today.csv").unlink()
