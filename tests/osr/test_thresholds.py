import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr

from rcd_mm.osr.thresholds import Threshold, accept_range, fit_threshold
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.levels import highest_level, images_needed
from tests.evaluation.simulated import CORRECT, KNOWN


@pytest.mark.parametrize(
    ("rule", "values"),
    [("paper", {0.5: 7, 0.75: 4, 0.9: 2}), ("paper_correct", {0.5: 5, 0.75: 2}), ("conformal", {0.5: 5, 0.75: 4})],
)
def test_worked_example(rule, values):
    for level, value in values.items():
        assert fit_threshold(KNOWN, level, rule, CORRECT) == Threshold(value, rule, level, images=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((KNOWN, 0.9), r"at least 9 held-out images; got 8\. Add images, or accept 0\.88 or less"),
        ((KNOWN, 0.9, "paper_correct", CORRECT), "needs 8 of the 8 held-out images to have the right class; 6 have"),
        ((KNOWN, 0.5, "paper_correct"), "needs `correct`"),
        ((KNOWN, 0.5, "conformel"), "Did you mean 'conformal'"),
        ((KNOWN, 95), "such as 0.95; got 95"),
        ((KNOWN, 1, "paper"), "below 1"),
        (([], 0.9, "paper"), "got 0"),
        (([1, np.nan], 0.5), "not finite"),
    ],
)
def test_a_threshold_that_cannot_be_set_says_why(arguments, message):
    with pytest.raises(RCDError, match=message):
        fit_threshold(*arguments)


def test_ranks_are_exact_where_floats_are_not():
    assert fit_threshold(range(9), 0.9).value == 0
    assert fit_threshold(range(100), 0.55, "paper").value == 45


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.integers(1, 99))
def test_the_papers_rule_is_the_highest_score_that_accepts_enough(scores, percent):
    enough = [value for value in scores if 100 * sum(score >= value for score in scores) >= percent * len(scores)]
    assert fit_threshold(scores, percent / 100, "paper").value == max(enough)


@given(st.lists(st.integers(0, 9), min_size=10, max_size=30), st.integers(1, 90))
def test_the_conformal_promise_is_exact_with_ties(scores, percent):
    """Exchangeable images: each is as likely as any other to be the new one."""
    accepted = sum(
        score >= fit_threshold(np.delete(scores, row), percent / 100).value for row, score in enumerate(scores)
    )
    assert 100 * accepted >= percent * len(scores)


def false_rejection_rates(images, level, rule):
    """Of 1,000 thresholds on standard normal scores, for which the true rate is the normal distribution function."""
    held_out = np.random.default_rng(0).normal(size=(1000, images))
    return ndtr([fit_threshold(scores, level, rule).value for scores in held_out])


@pytest.mark.parametrize(("images", "level", "rank"), [(30, 0.95, 1), (70, 0.95, 3), (300, 0.95, 15), (25, 0.9, 2)])
def test_mean_false_rejection_rate_keeps_the_promise(images, level, rank):
    rates = false_rejection_rates(images, level, "conformal")
    noise = 3 * rates.std() / np.sqrt(len(rates))
    assert rates.mean() <= 1 - level + noise
    assert rates.mean() == pytest.approx(rank / (images + 1), abs=noise)


def test_the_papers_rule_promises_nothing_on_few_images():
    assert false_rejection_rates(20, 0.95, "paper").mean() > 0.08


@pytest.mark.parametrize(("images", "expected"), [(100, (0.848, 0.945)), (300, (0.871, 0.927)), (650, (0.880, 0.919))])
def test_accept_range(images, expected):
    assert accept_range(fit_threshold(range(images), 0.9)) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("rule", ["conformal", "paper"])
def test_accept_range_holds_nine_thresholds_in_ten(rule):
    low, high = accept_range(fit_threshold(range(40), 0.9, rule))
    accepted = 1 - false_rejection_rates(40, 0.9, rule)
    assert np.mean((low <= accepted) & (accepted <= high)) == pytest.approx(0.9, abs=0.03)


def test_highest_level_is_the_highest_that_the_images_allow():
    for images in range(1, 99):
        level = highest_level(images)
        assert images_needed(level) <= images < images_needed(round(level + 0.01, 2))
