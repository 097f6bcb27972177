"""What the plan `openood` needs of data sets and metrics."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from rcd_mm.datasets import OpenSetFolders
from rcd_mm.datasets.base import samples_of
from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import summarise


def test_a_tier_from_another_data_set_holds_only_the_classes_that_it_names(photos):
    source = {
        "type": "mmpretrain.OpenSetFolders",
        "data_root": photos,
        "classes": ["grey", "red"],
        "own_unknowns": False,
    }
    tested = samples_of(OpenSetFolders(photos, "test", unknown={"x": source}))
    assert sorted(each.label_name for each in tested if each.tier == "x") == ["grey"] * 7 + ["red"] * 7


def test_openoods_figures_are_means_over_tiers_with_unknown_as_the_positive_class():
    tiers = np.repeat(["known", "near_a", "near_b", "far_c"], [200, 40, 160, 60])
    scores = np.random.default_rng(0).normal(np.repeat([2, 1.5, 0, -1], [200, 40, 160, 60]))
    names = ["a"] * len(tiers)
    metrics = summarise(Predictions(list(map(str, range(460))), tiers.tolist(), names, names, scores))
    areas, rates = [], []
    for tier in ("near_a", "near_b"):
        rows = np.isin(tiers, ["known", tier])
        false, true, _ = roc_curve(tiers[rows] == tier, -scores[rows], drop_intermediate=False)
        areas.append(roc_auc_score(tiers[rows] == tier, -scores[rows]))
        rates.append(false[np.argmax(true >= 0.95)])
    assert (metrics["auroc/near"], metrics["fpr95_out/near"]) == pytest.approx((np.mean(areas), np.mean(rates)))
