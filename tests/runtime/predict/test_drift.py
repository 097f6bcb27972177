import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import rcd_runtime
from rcd_runtime import RCDError
from rcd_runtime.predict.drift import DriftMonitor, effective_size, upper_share
from tests.apis.commands import rcd, refusal
from tests.runtime.brightness import Brightness
from tests.runtime.data.layouts import write_lines

UNIFORM = np.arange(1000) / 1000


@pytest.mark.parametrize(("below", "photos"), [(2, 20), (9, 160), (800, 1600)])
def test_the_allowance_for_a_finite_reference_is_the_exact_bound(below, photos):
    bound = upper_share(below / photos, photos, 0.01)
    exact = stats.beta.ppf(0.99, below + 1, photos - below)
    assert bound == pytest.approx(exact, abs=1e-4)


def test_the_bets_equal_their_definition():
    scores = np.random.default_rng(0).uniform(size=90) ** 4
    bets = []
    for rank in (50, 200, 500):
        p0 = upper_share(rank / 1000, 1000, 0.025 / 3) + 0.05
        for odds in np.array([1.5, 2.5, 5, 15]) * p0 / (1 - p0):
            p1 = odds / (1 + odds)
            factors = np.where(scores < rank / 1000, p1 / p0, (1 - p1) / (1 - p0))
            bets.append(sum(1000 / (1000 + at) / (1001 + at) * factors[at:].prod() for at in range(90)))
    assert DriftMonitor(UNIFORM).update(scores).strength == pytest.approx(math.log(np.mean(bets)) / math.log(80))


@given(st.lists(st.integers(0, 600), max_size=6))
def test_it_does_not_matter_how_often_one_looks(looks):
    scores = np.random.default_rng(1).uniform(size=600) * np.repeat([1, 0.3, 0.9], 200)
    monitor, whole = DriftMonitor(UNIFORM), DriftMonitor(UNIFORM).update(scores)
    drift = [monitor.update(part) for part in np.split(scores, sorted(looks))][-1]
    assert vars(drift) == pytest.approx(vars(whole))
    assert 200 < drift.first_flagged < 260


@pytest.mark.parametrize("group_size", [1, 10])
@pytest.mark.parametrize("extra_low_share", [0, 0.05])
def test_streams_within_the_tolerance_are_rarely_flagged_whatever_their_reference(extra_low_share, group_size):
    rng, flagged = np.random.default_rng(0), 0
    for _ in range(60):
        groups = np.arange(200) // group_size
        scores = np.where(rng.uniform(size=2000) < extra_low_share, -9, rng.normal(size=2000))
        drift = DriftMonitor(rng.normal(size=200)[groups], groups).update(scores)
        flagged += drift.overall or drift.first_flagged is not None
    assert flagged <= 3


@pytest.mark.parametrize("large_groups", [0, 5])
def test_a_model_of_160_photos_flags_40_percent_of_rejections_and_no_steady_stream(large_groups):
    """Earlier releases stored such large groups for independent photos."""
    rng, soon, false = np.random.default_rng(0), 0, 0
    groups = np.where(np.arange(160) < 16 * large_groups, np.arange(160) // 16, np.arange(160))
    for _ in range(60):
        reference = rng.uniform(size=160)
        threshold = np.sort(reference)[7]
        scores = np.where(rng.uniform(size=200) < 0.4, rng.uniform(0, threshold, 200), rng.uniform(threshold, 1, 200))
        soon += DriftMonitor(reference, groups).update(scores).first_flagged is not None
        steady = DriftMonitor(reference, groups).update(rng.uniform(size=10_000))
        false += steady.overall or steady.first_flagged is not None
    assert soon >= 57
    assert false <= 3


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9, 1])
@pytest.mark.parametrize("share", [0.05, 0.5])
def test_groups_count_for_as_many_photos_as_the_simulated_variance_of_the_share_says(correlation, share):
    rng, groups = np.random.default_rng(0), np.arange(1000) // 10
    shared, own = rng.normal(size=(2000, 100))[:, groups], rng.normal(size=(2000, 1000))
    scores = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own
    truth = share * (1 - share) / (scores < stats.norm.ppf(share)).mean(axis=1).var()
    assert 0.6 * truth < np.median([effective_size(each, groups, share) for each in scores[:20]]) < 1.1 * truth


def test_a_late_change_is_flagged_soon_and_the_flag_goes_down_afterwards():
    rng, monitor = np.random.default_rng(0), DriftMonitor(UNIFORM)
    assert monitor.update(rng.uniform(size=50_000)).first_flagged is None
    drift = monitor.update(rng.uniform(0, 0.3, size=2000))
    assert (drift.recent, drift.overall) == (True, False)
    assert 50_000 < drift.first_flagged < 50_100
    assert drift.sentence().startswith("100% of the last 200 photos score below 0.5, as 50% of the model's")
    assert not monitor.update(rng.uniform(size=400)).recent


def test_higher_scores_ties_and_order_flag_nothing_overall():
    assert DriftMonitor(UNIFORM).update(UNIFORM + 0.5).first_flagged is None
    assert DriftMonitor(np.ones(500)).update(np.ones(500)).first_flagged is None
    assert not DriftMonitor(UNIFORM).update(UNIFORM[::-1]).overall


@pytest.mark.parametrize(("reference", "groups"), [(None, None), (UNIFORM[:2], None), (UNIFORM, np.zeros(1000))])
def test_too_little_evidence_is_named(reference, groups):
    with pytest.raises(RCDError, match="rcd calibrate"):
        DriftMonitor(reference, groups)


@pytest.fixture
def _brightness(monkeypatch):
    monkeypatch.setattr("rcd_runtime.predict.drift.load", lambda path: Brightness())


@pytest.mark.usefixtures("_brightness")
def test_monitor_reads_files_in_order_and_only_this_models_rows(tmp_path):
    steady = [f"{score},first" for score in np.random.default_rng(0).uniform(45, 255, 300)]
    monday = write_lines(tmp_path / "monday.csv", ["score,model_id", *steady, *["1,other"] * 99, ",first"])
    outcome = rcd("monitor", "model", monday)
    assert "No drift is flagged" in outcome.out
    assert "of all 300 photos" in outcome.said
    assert "Left out 99 rows" in outcome.said

    (tuesday := tmp_path / "tuesday.json").write_text(json.dumps([{"score": 9.5, "model_id": "first"}] * 40))
    assert "new classes" in rcd("monitor", "model", monday, tuesday, status=1).said
    drift = json.loads(rcd("monitor", "model", monday, tuesday, "--json", status=1).out)
    assert (drift["photos"], drift["recent"]) == (340, True)
    assert 300 < drift["first_flagged"] < 310
    saved = write_lines(tmp_path / "saved.csv", ["Answers", "Score;Model_ID", "", *["9,5;first"] * 40])
    assert vars(rcd_runtime.monitor(Brightness(), [monday, saved])) == drift


@pytest.mark.usefixtures("_brightness")
def test_monitor_names_mistakes(tmp_path):
    def error(name, *lines):
        return refusal("monitor", "model", write_lines(tmp_path / name, lines))

    assert "line 3: the score 'high'" in error("a.csv", "score", "1", "high")
    assert "no column 'score'" in error("a.csv", "path,label")
    assert "no scores of the model first" in error("a.csv", "score,model_id", "1,other")
    assert "no scores of the model first" in error("a.csv", "score,threshold", "1,0.5")
    assert "not a JSON list of predictions" in error("a.json", "[1]")
    released = write_lines(tmp_path / "a.csv", ["score,threshold", "99,50"])
    assert "have no model_id" in rcd("monitor", "model", released).said
    assert "tolerance is a share" in refusal("monitor", "model", released, "--tolerance", 5)
