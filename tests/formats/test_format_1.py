"""Files of format 1 always load and mean the same. The model is RCD on a DINOv2 of one narrow block."""

import json
from dataclasses import replace

import pytest

import rcd_mm
from tests.apis.commands import csv_rows, predicted, rcd


def test_the_model_gives_its_pinned_answers(pinned, monkeypatch):
    monkeypatch.chdir(pinned)
    expected = json.loads((pinned / "answers.json").read_text())
    assert {row["prediction"] for row in expected} == {"blue", "red", None}
    for row in expected:
        row["score"] = pytest.approx(row["score"], abs=1e-4)
    rows = predicted("model", "photos")
    assert [dict(list(row.items())[: len(expected[0])]) for row in rows] == expected
    assert [(row["confidence"], row["verdict"]) for row in rows] == [
        (None, "known" if row["known"] else "unknown") for row in expected
    ]


def test_evaluate_writes_the_pinned_predictions(pinned, tmp_path):
    rcd("evaluate", pinned / "model", pinned / "photos", "--out", tmp_path)
    rows, expected = csv_rows(tmp_path / "predictions.csv"), csv_rows(pinned / "predictions.csv")
    scores, expected_scores = ([float(row.pop("score")) for row in each] for each in (rows, expected))
    threshold = rcd_mm.load(pinned / "model").threshold.value
    assert [row.pop("verdict") for row in rows] == ["known" if each >= threshold else "unknown" for each in scores]
    assert rows == expected
    assert scores == pytest.approx(expected_scores, abs=1e-4)


def test_the_predictions_give_the_pinned_metrics(pinned):
    threshold = rcd_mm.load(pinned / "model").threshold.value
    metrics = json.loads(rcd("metrics", pinned / "predictions.csv", "--threshold", threshold, "--json").out)
    expected = json.loads((pinned / "metrics.json").read_text())
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def test_saving_it_again_makes_format_2_with_the_same_answers(pinned, folder):
    before = rcd_mm.load(folder)
    after = rcd_mm.calibrate(folder, accept=before.threshold.level)
    assert (before.description.format_version, after.description.format_version) == (1, 2)
    photos = sorted(pinned.glob("photos/*/*"))
    assert [replace(each, model_id=after.id) for each in before.predict(photos)] == after.predict(photos)
