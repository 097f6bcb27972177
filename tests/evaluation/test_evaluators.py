from itertools import zip_longest

import pytest
import torch
from mmengine.evaluator import Evaluator
from mmengine.registry import DefaultScope
from mmpretrain.structures import DataSample

from rcd_mm.evaluation.summary import summarise
from tests.evaluation.simulated import CLASSES, simulate, with_unsure, worked_example

ALL_METRICS = [{"type": name} for name in ("OSRMetric", "OSCRMetric", "OpenSetMacroF1")]


def samples_of(predictions):
    samples = []
    columns = predictions.tiers, predictions.labels, predictions.closest, predictions.scores, predictions.verdicts or ()
    for tier, label, closest, score, verdict in zip_longest(*columns):
        sample = DataSample(metainfo={"tier": tier}, known_score=score, **({"verdict": verdict} if verdict else {}))
        sample.set_gt_label(CLASSES.index(label) if tier == "known" else -1)
        samples.append(sample.set_pred_label(CLASSES.index(closest)).set_pred_score(torch.full((3,), 1 / 3)))
    return samples


def evaluate(metrics, samples, size=None):
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        evaluator = Evaluator(metrics)
    for start in range(0, len(samples), 4):
        evaluator.process(samples[start : start + 4])
    return evaluator.evaluate(size or len(samples))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (
            {"type": "OSRMetric"},
            {"acc": 0.75, "auroc/all": 0.7125, "fpr95/all": 0.8, "aupr_in/all": 67 / 84, "aupr_out/all": 103 / 165},
        ),
        ({"type": "OSCRMetric"}, {"oscr/all": 0.5375, "aurc/all": 0.395466072}),
        ({"type": "OpenSetMacroF1"}, {"macro_f1/all": 0.534523810, "accept_rate": 7 / 8, "reject_rate/all": 0.4}),
        (
            {"type": "OpenSetMacroF1", "threshold": 5},
            {"macro_f1/all": 0.545887446, "accept_rate": 5 / 8, "reject_rate/all": 0.6},
        ),
    ],
    ids=["OSRMetric", "OSCRMetric", "the model's threshold", "a given threshold"],
)
def test_worked_example(metric, expected):
    logged = evaluate([metric], samples_of(worked_example().at_threshold(4)))
    assert logged == pytest.approx({f"osr/{key}": value for key, value in expected.items()})


def test_the_log_has_the_keys_of_the_result_file_in_any_order_and_without_padding():
    predictions = with_unsure(simulate(), 0.5, {0, 1, 119})
    samples = samples_of(predictions)[::-1]
    logged = evaluate(ALL_METRICS, samples + samples[:3], size=len(samples))
    assert logged == {f"osr/{key}": value for key, value in summarise(predictions).items()}


def test_no_threshold_leaves_its_figures_out():
    logged = evaluate(ALL_METRICS, samples_of(worked_example()))
    assert logged.keys() == {f"osr/{key}" for key in summarise(worked_example())}


def test_a_stock_classifier_is_scored_by_its_largest_probability():
    samples = [
        DataSample().set_gt_label(label).set_pred_label(0).set_pred_score(torch.tensor([top, 1 - top]))
        for label, top in [(0, 0.9), (1, 0.8), (0, 0.6), (-1, 0.7)]
    ]
    logged = evaluate(ALL_METRICS, samples)
    assert (logged["osr/auroc/all"], logged["osr/oscr/all"]) == pytest.approx((2 / 3, 1 / 3))
