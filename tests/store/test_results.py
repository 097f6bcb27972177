import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from rcd_mm.osr.error_cap import ErrorCap
from rcd_mm.osr.thresholds import Threshold
from rcd_mm.store.results import find_runs, read_run
from rcd_runtime.utils.errors import RCDError
from tests.evaluation.simulated import make_record, make_run, shuffled, simulate, with_unsure, worked_example


def test_the_files_of_the_worked_example(tmp_path):
    threshold, cap = Threshold(5.0, "paper", 0.6, 8), ErrorCap(0.7, 0.05, 45, True)
    run = make_run(tmp_path, with_unsure(worked_example(), 5, {3, 8}), threshold=threshold, error_cap=cap)
    assert json.loads((tmp_path / "metrics.json").read_text()) == run.metrics
    assert (run.metrics["oscr/all"], run.metrics["unsure_rate"]) == pytest.approx((0.5375, 1 / 8))
    assert (tmp_path / "predictions.csv").read_text().splitlines()[:2] == [
        "id,tier,label,closest,score,verdict",
        "00.jpg,known,gull,gull,9.0,known",
    ]
    assert list(csv.reader((tmp_path / "per_class.csv").read_text().splitlines())) == [
        ["class", "tier", "images", "accuracy", "accept_rate", "confused_with", "confusions", "unsure_rate"],
        ["gull", "known", "3", str(1 / 3), str(2 / 3), "tern", "1", str(1 / 3)],
        ["tern", "known", "3", "1.0", str(2 / 3), "", "0", "0.0"],
        ["wren", "known", "2", "1.0", "0.5", "", "0", "0.0"],
        ["owl", "all", "5", "", "0.4", "gull", "2", "0.2"],
    ]
    assert (run.threshold, run.error_cap, run.record) == (threshold, cap, make_record(score_options={}))
    assert scores_of_examples(run) == {"highest_unknown": [5], "lowest_known": [2, 4, 4], "unsure_known": [7]}


def scores_of_examples(run):
    return {kind: [each.score for each in examples] for kind, examples in run.examples.items() if examples}


def test_results_that_were_stored_without_verdicts_get_them_from_their_threshold(tmp_path):
    make_run(tmp_path, worked_example())
    assert (tmp_path / "predictions.csv").read_text().splitlines()[0] == "id,tier,label,closest,score"
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["error_cap"]
    stored["threshold"] = {"value": 5.0, "rule": "paper", "level": 0.6, "images": 8}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    run = read_run(tmp_path)
    assert run.predictions.verdicts == ["known"] * 5 + ["unknown"] * 3 + ["known"] * 2 + ["unknown"] * 3
    assert run.metrics["macro_f1/all"] == pytest.approx(0.545887446)
    assert scores_of_examples(run) == {"highest_unknown": [7, 5], "lowest_known": [2, 4, 4], "highest_wrong": [7]}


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


def test_features_read_back_and_a_nan_loss_is_left_out(tmp_path):
    features = np.arange(52.0).reshape(13, 2, 2)
    run = make_run(tmp_path, worked_example(), features=features, losses=[{"epoch": 1, "loss": float("nan")}])
    stored = {name: each.tolist() for name, each in run.read_embeddings().items()}
    causal, counterfactual = features.swapaxes(0, 1).tolist()
    assert stored == {"rows": list(range(13)), "causal": causal, "counterfactual_1": counterfactual}
    assert run.losses == [{"epoch": 1}]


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
