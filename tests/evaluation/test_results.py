import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from rcd_mm.evaluation.results import find_runs, read_run, write_results
from rcd_mm.osr.thresholds import Threshold
from rcd_runtime.utils.errors import RCDError
from tests.evaluation.simulated import CLASSES, make_record, make_run, shuffled, simulate, worked_example


def test_the_files_of_the_worked_example(tmp_path):
    example, threshold = worked_example(), Threshold(5.0, "paper", 0.6, 8)
    metrics = write_results(
        tmp_path, example, classes=CLASSES, threshold=threshold, record=make_record(), image_paths=example.ids
    )
    assert json.loads((tmp_path / "metrics.json").read_text()) == metrics
    assert (metrics["oscr/all"], metrics["macro_f1/all"]) == pytest.approx((0.5375, 0.545887446))
    assert (tmp_path / "predictions.csv").read_text().splitlines()[:2] == [
        "id,tier,label,closest,score",
        "00.jpg,known,gull,gull,9.0",
    ]
    assert list(csv.reader((tmp_path / "per_class.csv").read_text().splitlines())) == [
        ["class", "tier", "images", "accuracy", "accept_rate", "confused_with", "confusions"],
        ["gull", "known", "3", str(1 / 3), str(2 / 3), "tern", "1"],
        ["tern", "known", "3", "1.0", str(2 / 3), "", "0"],
        ["wren", "known", "2", "1.0", "0.5", "", "0"],
        ["owl", "all", "5", "", "0.4", "gull", "2"],
    ]
    run = read_run(tmp_path)
    assert (run.threshold, run.record) == (threshold, make_record())
    assert [example.score for example in run.highest_unknown] == [7, 5, 4, 3, 1]
    assert [example.score for example in run.lowest_known[:3]] == [2, 4, 4]


@pytest.mark.parametrize("classes", [("=cmd()", "007", "NA"), ("gull ", 'a,"b"', "鷗")], ids=["cells", "names"])
def test_a_run_reads_back_to_the_same_figures(tmp_path, classes):
    predictions = simulate(classes=classes)
    run = make_run(tmp_path, predictions, classes=classes)
    assert run.metrics == pytest.approx(json.loads((tmp_path / "metrics.json").read_text()))
    assert run.predictions.labels[:3] == [name.strip() for name in classes]
    assert np.array_equal(run.predictions.scores, predictions.scores)
    for name in ("predictions.csv", "per_class.csv"):
        rows = csv.reader((tmp_path / name).read_text(encoding="utf-8").splitlines())
        assert not [cell for row in rows for cell in row if cell.startswith("=")]


def test_the_fingerprint_follows_the_images_and_not_the_answers():
    first = simulate()
    assert shuffled(simulate(seed=1)).fingerprint() == first.fingerprint()
    for column, value in {"ids": "new.png", "tiers": "easy", "labels": "owl"}.items():
        assert replace(first, **{column: [*getattr(first, column)[:-1], value]}).fingerprint() != first.fingerprint()


def test_a_diverged_model_leaves_the_last_results_alone(tmp_path):
    metrics = make_run(tmp_path, simulate()).metrics
    diverged = simulate()
    diverged.scores[-1] = np.nan
    with pytest.raises(RCDError, match="not finite"):
        make_run(tmp_path, diverged)
    assert read_run(tmp_path).metrics == metrics


def test_a_second_test_drops_old_features_and_survives_a_nan_loss(tmp_path):
    embeddings = {"rows": np.arange(2), "causal": np.arange(6.0).reshape(3, 2).T}
    stored = make_run(tmp_path, simulate(), embeddings=embeddings).read_embeddings()
    assert stored["causal"].tolist() == [[0, 2, 4], [1, 3, 5]]
    run = make_run(tmp_path, simulate(), losses=[{"epoch": 1, "loss": float("nan")}])
    assert (run.read_embeddings(), run.losses) == ({}, [{"epoch": 1}])


def test_finished_runs_are_found_once_at_any_depth(tmp_path):
    for name in ("a", "b/deep", "unfinished"):
        make_run(tmp_path / name, simulate())
    (tmp_path / "unfinished/metrics.json").unlink()
    assert [run.folder for run in find_runs([tmp_path, tmp_path / "b"])] == [tmp_path / "a", tmp_path / "b/deep"]


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), ("[]", "damaged"), ('{"format_version": 2}', "format 2.*Upgrade")]
)
def test_a_bad_description_is_named(tmp_path, text, message):
    make_run(tmp_path, simulate())
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(RCDError, match=rf"run\.json.*{message}"):
        read_run(tmp_path)
