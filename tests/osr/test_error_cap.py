import re

import numpy as np
import pytest
from scipy.stats import binom

from rcd_mm.osr.error_cap import ErrorCap, fit_error_cap, photos_needed
from rcd_runtime.utils.errors import RCDError


def fit(photos, wrong=(), max_error=0.02, groups=None, accepted=None):
    """Fit on photos whose confidence falls from 1 by 0.0001 a row."""
    rows = np.arange(photos)
    accepted = np.ones(photos, dtype=bool) if accepted is None else accepted
    groups = rows if groups is None else groups
    return fit_error_cap(1 - rows / 10_000, ~np.isin(rows, wrong), accepted, groups, max_error, exact=False)


@pytest.mark.parametrize("max_error", [0.001, 0.02, 0.05, 0.3, 0.95])
def test_photos_needed_is_the_fewest_that_pass_the_binomial_test(max_error):
    needed = photos_needed(max_error)
    assert binom.cdf(0, needed, max_error) <= 0.1 < binom.cdf(0, needed - 1, max_error)
    assert fit(needed, max_error=max_error).groups == needed


@pytest.mark.parametrize("max_error", [0, 1, 2, -0.1, float("nan")])
def test_a_cap_that_is_no_share_is_refused(max_error):
    with pytest.raises(RCDError, match="above 0 and below 1"):
        photos_needed(max_error)


def test_114_answers_allow_no_error():
    assert fit(114) == ErrorCap(0.0, 0.02, 114, exact=False)
    with pytest.raises(RCDError, match=r"at least 114 accepted photos.*got 113\. .*raise the cap to 0\.021,"):
        fit(113)
    with pytest.raises(RCDError, match=r"wrong on 1 of its 114 .* at least 194 photos"):
        fit(114, wrong=[113])


def test_194_answers_allow_one_error():
    assert fit(194, wrong=[150]).groups == 194
    for cap in fit(193, wrong=[150]), fit(194, wrong=[150, 151]):
        assert (cap.value, cap.groups) == (pytest.approx(1 - 0.0113), 114)


def test_the_search_ends_at_the_first_failure():
    assert binom.cdf(2, 300, 0.02) < 0.1
    assert fit(300, wrong=[150, 151]).groups == 114


def test_one_confident_error_does_not_refuse_a_large_set():
    assert fit(2000, wrong=[0]).value == 0


def test_rejected_photos_count_neither_way():
    assert fit(115, wrong=[0], accepted=np.arange(115) > 0).groups == 114


def test_a_group_counts_once_and_is_wrong_if_any_answer_is():
    with pytest.raises(RCDError, match="the 339 photos count as 113"):
        fit(339, groups=np.arange(339) // 3)
    with pytest.raises(RCDError, match="wrong on 1 of its 114"):
        fit(342, wrong=[2], groups=np.arange(342) // 3)
    assert fit(582, wrong=[450, 451, 452], groups=np.arange(582) // 3).groups == 194


def test_tied_photos_are_answered_together():
    with pytest.raises(RCDError, match="wrong on 20 of its 200"):
        fit_error_cap(np.ones(200), np.arange(200) < 180, np.ones(200), np.arange(200), 0.02, exact=True)


def test_the_cap_on_offer_is_the_lowest_that_works():
    wrong = range(0, 1000, 25)
    with pytest.raises(RCDError, match="errs too often") as refusal:
        fit(1000, wrong)
    offer = float(re.search(r"raise the cap to ([\d.]+),", str(refusal.value))[1])
    assert fit(1000, wrong, offer).max_error == offer
    for lower in range(20, round(offer * 1000)):
        with pytest.raises(RCDError):
            fit(1000, wrong, lower / 1000)


@pytest.mark.parametrize(("photos", "wrong"), [(0, []), (200, range(200))])
def test_no_cap_is_offered_where_none_would_work(photos, wrong):
    with pytest.raises(RCDError, match=r"(Add photos|improve the model)\.$"):
        fit(photos, wrong)


def broken_share(base, slope, largest_group, count_groups=True, runs=1000):
    """How often a cap of 0.05 is granted and does not hold, where a photo errs at base + slope * (1 - confidence).

    Confidence is uniform, so the true share of errors above a cut-off c is base + slope * (1 - c) / 2. The photos of a
    group are copies of one another.
    """
    rng = np.random.default_rng(0)
    broken = 0
    for _ in range(runs):
        confidences = rng.random(400)
        correct = rng.random(400) > base + slope * (1 - confidences)
        rows = np.repeat(np.arange(400), rng.integers(1, largest_group + 1, 400))
        groups = rows if count_groups else np.arange(len(rows))
        try:
            cap = fit_error_cap(confidences[rows], correct[rows], np.ones(len(rows)), groups, 0.05, exact=True)
        except RCDError:
            continue
        broken += base + slope * (1 - cap.value) / 2 > 0.05
    return broken / runs


@pytest.mark.parametrize("largest_group", [1, 8])
@pytest.mark.parametrize(("base", "slope"), [(0, 0.2), (0.0501, 0)], ids=["rising errors", "just above the cap"])
def test_the_cap_is_kept_nine_times_in_ten(base, slope, largest_group, monkeypatch):
    monkeypatch.setattr("rcd_mm.osr.error_cap._CAPS_TO_OFFER", [])  # wording the refusals would take most of the time
    # 0.12 is two standard errors above the claim. The lower bound fails a rule that keeps the cap by refusing.
    assert 0.02 < broken_share(base, slope, largest_group) < 0.12


def test_the_cap_would_not_be_kept_if_copies_counted_as_photos():
    assert broken_share(0, 0.2, largest_group=8, count_groups=False, runs=300) > 0.15
