import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score, roc_curve

from rcd_mm.osr.metrics import Curves, auroc, class_f1, macro_f1, oscr, threshold_free_metrics
from rcd_runtime.utils.errors import RCDError
from tests.evaluation.simulated import CORRECT, KNOWN, UNKNOWN_SCORES

FEW_LEVELS = st.integers(-3, 3)
KNOWN_IMAGES = st.lists(st.tuples(FEW_LEVELS, st.booleans()), min_size=1, max_size=20)
UNKNOWN_IMAGES = st.lists(FEW_LEVELS, min_size=1, max_size=20)


def test_worked_example():
    expected = {
        "acc": 0.75,
        "auroc": 0.7125,
        "oscr": 0.5375,
        "fpr95": 0.8,
        "aupr_in": 67 / 84,
        "aupr_out": 103 / 165,
        "aurc": 0.395466072,
    }
    assert threshold_free_metrics(KNOWN, CORRECT, UNKNOWN_SCORES) == pytest.approx(expected, abs=1e-9)


def test_worked_example_curve():
    curves = Curves.from_scores(KNOWN, CORRECT, UNKNOWN_SCORES)
    assert curves.fpr.tolist() == [0, 0, 0, 0.2, 0.4, 0.6, 0.8, 0.8, 1]
    assert curves.ccr.tolist() == [0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.625, 0.75, 0.75]
    assert [curves.ccr_at_fpr(fpr) for fpr in (0, 0.2, 0.5, 1)] == [0.25, 0.375, 0.5, 0.75]
    with pytest.warns(UserWarning, match="5 unknown images cannot resolve"):
        assert curves.ccr_at_fpr(0.1) == 0.25


def test_worked_example_aurc_of_known_images():
    assert Curves.from_scores(KNOWN, CORRECT, UNKNOWN_SCORES).aurc_known() == pytest.approx(0.190178571)


@pytest.mark.parametrize(
    ("threshold", "last_class", "mean"), [(4, 1 / 2, 0.534523810), (5, 6 / 11, 0.545887446)], ids=["t=4", "t=5"]
)
def test_worked_example_macro_f1(threshold, last_class, mean):
    labels = [0, 1, 2, 0, 1, 2, 0, 1] + [-1] * 5
    answers = np.where(np.array(KNOWN + UNKNOWN_SCORES) >= threshold, [0, 1, 2, 1, 1, 2, 2, 1, 0, 1, 2, 0, 2], -1)
    assert class_f1(labels, answers, 3)[0] == pytest.approx([2 / 5, 4 / 7, 2 / 3, last_class])
    assert macro_f1(labels, answers, 3) == pytest.approx(mean)


@pytest.mark.parametrize("levels", [1, 4, 10**9], ids=["one score", "many ties", "no ties"])
def test_agrees_with_scikit_learn(levels):
    rng = np.random.default_rng(levels)
    known, unknown = rng.integers(levels, size=(2, 140)).max(axis=0), rng.integers(levels, size=90)
    correct = rng.random(140) < 0.7
    scores, is_known, right = np.r_[known, unknown], np.arange(230) < 140, np.r_[correct, [False] * 90]
    fpr, tpr, _ = roc_curve(is_known, scores, drop_intermediate=False)
    counted = right | ~is_known
    expected = {
        "acc": correct.mean(),
        "auroc": roc_auc_score(is_known, scores),
        "oscr": correct.mean() * roc_auc_score(is_known[counted], scores[counted]),
        "fpr95": fpr[tpr >= 0.95].min(),
        "aupr_in": average_precision_score(is_known, scores),
        "aupr_out": average_precision_score(~is_known, -scores),
        "aurc": np.mean([1 - right[scores >= score].mean() for score in scores]),
    }
    assert threshold_free_metrics(known, correct, unknown) == pytest.approx(expected, abs=1e-12)


def test_macro_f1_agrees_with_scikit_learn_and_counts_an_absent_class():
    labels, answers = np.random.default_rng(0).integers(-1, 4, size=(2, 200))
    expected = f1_score(labels, answers, labels=range(-1, 5), average="macro", zero_division=0)
    assert macro_f1(labels, answers, 5) == pytest.approx(expected)


@given(KNOWN_IMAGES, UNKNOWN_IMAGES)
def test_areas_count_pairs_and_give_a_tie_half(images, unknown):
    known, correct = np.transpose(images)
    wins = (np.sign(np.subtract.outer(known, unknown)) + 1) / 2
    assert auroc(known, unknown) == pytest.approx(wins.mean())
    assert oscr(known, correct, unknown) == pytest.approx((wins * correct[:, None]).mean())


@given(KNOWN_IMAGES, UNKNOWN_IMAGES, st.data())
def test_only_the_ranks_of_the_scores_matter(images, unknown, data):
    expected = threshold_free_metrics(*np.transpose(images), unknown)
    known, correct = np.transpose(data.draw(st.permutations(images)))
    assert threshold_free_metrics(np.exp(known), correct, np.exp(data.draw(st.permutations(unknown)))) == expected


def test_perfect_separation_gives_an_oscr_of_one():
    assert oscr([3, 4], [True, True], [1, 2]) == 1


def test_scores_closer_than_float32_can_tell_are_not_tied():
    assert auroc([1 + 1e-12], [1]) == 1


@pytest.mark.parametrize(
    ("known", "correct", "unknown", "message"),
    [
        ([], [], [1], "one or more known images"),
        ([1], [True], [], "one or more unknown images"),
        ([1, np.nan], [True, True], [1], "1 of 2 known images have a score that is not finite"),
        ([1], [True], [-np.inf], "1 of 1 unknown images"),
        ([[1, 2]], [[True, True]], [1], r"got shape \(1, 2\)"),
        ([1, 2], [True], [1], "`correct`"),
    ],
)
def test_bad_scores_are_refused(known, correct, unknown, message):
    with pytest.raises(RCDError, match=message):
        threshold_free_metrics(known, correct, unknown)


@pytest.mark.parametrize(
    ("labels", "answers", "message"),
    [([0, 3], [0, 0], "from -1 to 2; got 3"), ([0, 1], [0, -2], "got -2"), ([0, 1], [0], "one prediction for each")],
)
def test_macro_f1_refuses_what_it_would_miscount(labels, answers, message):
    with pytest.raises(RCDError, match=message):
        macro_f1(labels, answers, 3)
