"""The kernel head as a scikit-learn estimator, on simulated embeddings."""

import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils.estimator_checks import parametrize_with_checks

from rcd_mm import KernelClassifier, RCDError
from rcd_mm.osr.kernel import KernelSettings

NAMES = np.array(["ant", "bee", "cat", "dog", "eel"])
MEANS = np.random.default_rng(0).normal(size=(len(NAMES), 128))


def draw(classes, rows_a_class, seed, spread=0.7):
    labels = np.repeat(classes, rows_a_class)
    return MEANS[labels] + spread * np.random.default_rng(seed).normal(size=(len(labels), 128)), NAMES[labels]


def reference_scores(X, y, asked, width_from=None):
    """The largest mean less half the variance, from scikit-learn's Gaussian process."""
    units = normalize(X if width_from is None else width_from)
    width = (1 - units @ units.T)[~np.eye(len(units), dtype=bool)].mean()
    process = GaussianProcessRegressor(RBF(np.sqrt(width)), alpha=0.03, optimizer=None)
    means, deviations = process.fit(normalize(X), y[:, None] == np.unique(y)).predict(normalize(asked), return_std=True)
    return means.max(1) - 0.5 * (deviations[:, 0] ** 2 + 0.03)


def test_scores_are_those_of_a_gaussian_process_and_the_threshold_is_their_leave_one_out_rank():
    (X, y), (asked, _) = draw([0, 1, 2], 13, 1), draw([0, 4], 5, 2)
    fitted = KernelClassifier(accept=0.9).fit(X, y)
    assert fitted.score_samples(asked) == pytest.approx(reference_scores(X, y, asked), abs=1e-4)
    groups = fitted.groups_
    left_out = [reference_scores(X[groups != each], y[groups != each], X[groups == each], X) for each in set(groups)]
    # The conformal rule accepts 0.9 * (39 + 1) rows.
    assert fitted.threshold_ == pytest.approx(np.sort(np.concatenate(left_out))[-36], abs=1e-4)


def test_it_accepts_its_share_of_new_rows_and_rejects_a_new_class():
    fitted, (X, y) = KernelClassifier().fit(*draw([0, 1, 2], 100, 1)), draw([0, 1, 2], 500, 2)
    answers = fitted.predict(X)
    assert (answers == y).mean() == pytest.approx(0.95, abs=0.03)
    assert ((answers == "unknown") == (fitted.score_samples(X) < fitted.threshold_)).all()
    assert set(fitted.predict(draw([3], 50, 3)[0])) == {"unknown"}
    assert "unknown" not in KernelClassifier(accept=None).fit(*draw([0, 1], 20, 1)).predict(draw([3], 50, 3)[0])


@pytest.mark.parametrize("sizes", [[40, 40, 40, 3], [300, 3, 3, 3]], ids=["one rare class", "most classes rare"])
def test_it_accepts_a_rare_class_and_still_rejects_a_new_one(sizes):
    training = draw([0, 1, 2, 3], sizes, 1)
    common, rare, new = (draw([label], 200, 2)[0] for label in (0, 3, 4))
    fitted, plain = KernelClassifier().fit(*training), KernelClassifier(balance=0).fit(*training)
    assert (plain.predict(rare) == "dog").mean() < 0.5
    assert (fitted.predict(rare) == "dog").mean() > 0.9
    assert (fitted.predict(common) == "ant").mean() > 0.85
    assert set(fitted.predict(new)) == {"unknown"}


def test_probabilities_are_calibrated_where_classes_overlap():
    fitted, (X, y) = KernelClassifier().fit(*draw([0, 1, 2, 3], 150, 1, 5.5)), draw([0, 1, 2, 3], 500, 2, 5.5)
    probabilities = fitted.predict_proba(X)
    accuracy = (fitted.classes_[probabilities.argmax(1)] == y).mean()
    assert accuracy < 0.85
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.05)


def test_it_works_in_a_pipeline_under_cross_validation_and_after_pickling():
    X, y = draw([0, 1, 2], 40, 1)
    pipeline, groups = make_pipeline(StandardScaler(), KernelClassifier(accept=0.9)), np.arange(len(y)) // 2
    assert cross_val_score(pipeline, X, y).mean() == pytest.approx(0.9, abs=0.07)
    grouped = cross_val_score(
        pipeline, X, y, groups=groups, cv=GroupKFold(3), params={"kernelclassifier__groups": groups}
    )
    assert grouped.mean() == pytest.approx(0.9, abs=0.07)
    search = GridSearchCV(pipeline, {"kernelclassifier__accept": [0.5, 0.95]}).fit(X, y)
    assert search.best_params_ == {"kernelclassifier__accept": 0.95}
    assert (pickle.loads(pickle.dumps(search)).predict(X) == search.predict(X)).all()


@pytest.mark.parametrize(
    ("labels", "options", "unknown"),
    [
        (["b", "a", "Unknown"], {}, "unknown"),
        ([7, 3, -1], {}, -1),
        ([-1, 1, 0], {"unknown_label": 0}, 0),
        ([7, 3, 5], {"unknown_label": "none"}, None),
    ],
)
def test_negatives_are_no_class_and_answers_keep_the_type_of_the_labels(labels, options, unknown):
    fitted = KernelClassifier(**options).fit(draw([0, 1, 2], 30, 1)[0], np.repeat(labels, 30))
    expected = [*labels, "none"] if unknown is None else [*labels[:2], unknown, unknown]
    assert fitted.predict(MEANS[:4]).tolist() == expected
    assert fitted.classes_.tolist() == sorted(set(expected[:-1]) - {unknown})


@settings(max_examples=10)
@given(st.permutations(range(60)), st.floats(0.01, 100))
def test_neither_the_order_of_the_rows_nor_their_scale_matters(order, scale):
    (X, y), (asked, _) = draw([0, 1, 2], 20, 1), draw([0, 3], 5, 2)
    first, second = KernelClassifier().fit(X, y), KernelClassifier().fit(X[order] * scale, y[order])
    assert second.threshold_ == pytest.approx(first.threshold_, abs=1e-4)
    assert second.score_samples(asked) == pytest.approx(first.score_samples(asked), abs=1e-4)


def test_copies_and_named_groups_do_not_vouch_for_each_other():
    X, y = draw([0, 1, 2], 30, 1)
    tripled = KernelClassifier().fit(X.repeat(3, axis=0), y.repeat(3))
    assert (tripled.predict(draw([0, 1, 2], 300, 2)[0]) != "unknown").mean() > 0.9
    X, y = draw([0, 1, 2], 30, 1, spread=1)
    groups = KernelClassifier().fit(X, y, ["visit"] * 5 + [None, "", np.nan, -1] * 21 + ["other"]).groups_
    assert np.bincount(groups).tolist() == [5] + [1] * 85


def test_an_outlier_is_left_out_unless_it_is_to_be_kept():
    X, y = draw([0, 1, 2], 30, 1)
    X[4] = -MEANS[:3].sum(0)
    assert set(range(90)) - set(KernelClassifier().fit(X, y).kept_rows_) == {4}
    assert len(KernelClassifier().fit(X, y, always_keep=[4]).kept_rows_) == 90
    kept = KernelClassifier(drop_outliers=False).fit(X, y)
    assert (len(kept.kept_rows_), kept.findings_[0].row) == (90, 4)


@pytest.mark.parametrize(
    ("options", "groups", "message"),
    [
        ({"accept": 95}, None, "such as 0.95; got 95"),
        ({"accept": 0.99}, None, "needs at least 99"),
        ({"noise": 0}, None, "'noise' must be a number above 0"),
        ({"accept": None, "max_error": 0.1}, None, "needs a threshold"),
        ({}, [1, 2], "2 groups"),
    ],
)
def test_mistakes_are_named(options, groups, message):
    with pytest.raises(RCDError, match=message):
        KernelClassifier(**options).fit(*draw([0, 1], 10, 1), groups)


@parametrize_with_checks(
    [KernelClassifier(accept=None, unknown_label=-99)],
    expected_failed_checks=lambda _: {
        "check_methods_subset_invariance": "It allows 1e-7, and the head computes in float32."
    },
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def crowded(spread, centre_of):
    """Forty classes, and blanks near a centre: some to fit with, and some unseen ones."""
    rng = np.random.default_rng(0)
    y = np.arange(1200) % 40
    X = rng.normal(size=(40, 32))[y] + spread * rng.normal(size=(1200, 32))
    return X, y, *np.split(centre_of(X) + 0.1 * rng.normal(size=(36, 32)), 2)


def test_blanks_are_rejected_where_classes_are_hard_to_tell_apart(monkeypatch):
    few_centres = partial(KernelSettings, most_exact_photos=0, centres=200)
    monkeypatch.setattr("rcd_mm.osr.estimator.KernelSettings", few_centres)
    X, y, blanks, unseen = crowded(2.5, lambda X: X[:5].mean(0))
    as_negatives = KernelClassifier(drop_outliers=False).fit(np.vstack([X, blanks]), [*y, *[-1] * len(blanks)])
    guarded = KernelClassifier(drop_outliers=False).fit(X, y, blanks=blanks)
    assert (as_negatives.predict(unseen) != -1).any()
    assert (guarded.predict(unseen) == -1).all()
    assert guarded.calibration_.best_classes[:, 0].tolist() == as_negatives.calibration_.best_classes[:, 0].tolist()


def test_a_class_that_looks_blank_keeps_its_scores_and_gets_a_warning(monkeypatch):
    said = []
    monkeypatch.setattr("rcd_mm.osr.estimator.log.warning", said.append)
    X, y, blanks, _ = crowded(0.1, lambda X: X[::40].mean(0))
    guarded = KernelClassifier().fit(X, y, blanks=blanks)
    assert (guarded.score_samples(X) == KernelClassifier().fit(X, y).score_samples(X)).all()
    assert ["may accept a blank" in each for each in said] == [True]
