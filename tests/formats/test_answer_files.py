"""Stored results of `evaluate` and answers of `predict` are read as they were."""

import json
import shutil
import time
from pathlib import Path

import pytest

import rcd_mm
import rcd_runtime
from tests.apis.commands import csv_rows, rcd
from tests.formats.stored import ANSWERING_MODEL, assert_same_rows, only_format_2, read_json

pytestmark = pytest.mark.usefixtures("workspace")


def test_the_predictions_give_the_metrics_beside_them(version):
    threshold = rcd_mm.load(ANSWERING_MODEL[version]).threshold.value
    metrics = json.loads(rcd("metrics", "results/predictions.csv", "--threshold", threshold, "--json").out)
    expected = read_json("results/metrics.json")
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def test_results_and_a_bench_folder_are_reported():
    rcd("report", "results", "bench", "--out", "report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert f">{read_json('results/metrics.json')['oscr/hard']:.3f}<" in page
    assert all(row["name"] in page for row in csv_rows("bench/table.csv"))


def test_evaluate_knows_stored_results_as_its_own(version):
    rcd("evaluate", ANSWERING_MODEL[version], "photos", "--out", "results")
    assert "oscr/hard" not in read_json("results/metrics.json")


@pytest.mark.parametrize("file", ["answers.csv", "answers.json"])
def test_answers_are_monitored(version, file):
    scores = [float(row["score"]) for row in csv_rows("answers.csv")]
    drift = rcd_runtime.monitor(ANSWERING_MODEL[version], file)
    assert drift.photos == len(scores)
    assert drift.overall_share == pytest.approx(sum(score < drift.cut for score in scores) / len(scores))


@only_format_2
@pytest.mark.parametrize("file", ["answers.csv", "answers.json"])
def test_resume_keeps_the_stored_answers_of_photos_that_are_gone(file):
    shutil.rmtree("photos/test/red")
    rcd("predict", "kernel", "photos/test", "--out", file, "--resume")
    rows = csv_rows(file) if file.endswith(".csv") else read_json(file)
    assert {row["path"]: (row["verdict"], float(row["score"])) for row in rows} == {
        row["path"]: (row["verdict"], pytest.approx(float(row["score"]), abs=1e-3))
        for row in csv_rows("expected/kernel.csv")
    }


@only_format_2
def test_a_stopped_predict_goes_on_from_its_stored_answers():
    (journal,) = Path("stopped_predict").iterdir()
    header, first, *others = map(json.loads, journal.read_text().splitlines())
    # Copying made the photos newer than the run. The marked score shows that a row was read, and not computed again.
    header["started"], first["score"] = time.time_ns() + 10**9, 0.875
    journal.write_text("".join(f"{json.dumps(entry)}\n" for entry in (header, first, *others)))
    rcd("predict", "kernel", "photos/test", "--out", "stopped_predict/answers.csv", "--resume")
    assert_same_rows("stopped_predict/answers.csv", "expected/kernel.csv", without=["score"])
    assert csv_rows("stopped_predict/answers.csv")[0]["score"] == "0.875"
    assert not journal.exists()
