"""Photos of no class measure the rejection, and `--reject` sets the threshold from them."""

import numpy as np
import pytest
import torch

import rcd_mm
from rcd_mm.osr.calibration import decide, retarget
from rcd_mm.osr.decision import CalibrationScores, CalibrationTargets
from rcd_mm.osr.scores.logits import HeadScore
from rcd_runtime.utils.errors import RCDError
from tests.apis.commands import QUICK, TINY, rcd, refusal
from tests.apis.test_default_fit import fit, write_colours
from tests.tiny import KNOWN, photo

PALE_RED = (205, 65, 55)

pytestmark = pytest.mark.usefixtures("only_copies_grouped")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def negatives(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("negatives"), 60, {"pale": PALE_RED}, seed=1)


@pytest.fixture(scope="module")
def rejecting(data, negatives, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rejecting")
    return folder, fit(data, folder, "--background", negatives, "--reject", 0.9).said


def rejected(model, images):
    return np.mean([not each.known for each in model.predict(images)])


def test_the_threshold_is_the_first_known_score_above_the_unknown_quantile():
    """Of 9 unknown scores, the 8th is the conformal bound for 0.8. It is 7.5, and 12 of 19 known scores lie above."""
    known, unknown = torch.arange(1.0, 20), torch.arange(9) + 0.5
    targets = CalibrationTargets().changed(None, None, 0.8)
    threshold = decide(HeadScore(), CalibrationScores(known, unknown_scores=unknown), targets, True).threshold
    assert (threshold.value, threshold.level) == (8, 0.6)
    with pytest.raises(RCDError, match="every known photo"):
        decide(HeadScore(), CalibrationScores(known, unknown_scores=unknown + 20), targets, True)


def test_photos_that_chose_the_level_give_no_exact_guarantee_for_it():
    scores = CalibrationScores(torch.arange(1.0, 20), unknown_scores=torch.arange(9) + 0.5)
    decision = decide(HeadScore(), scores, CalibrationTargets(reject=0.8), exact=True)
    assert (decision.threshold.exact, decision.threshold.also_chose) == (False, "level")
    assert retarget(decision, CalibrationTargets(0.9)).threshold.exact


def test_another_score_is_measured_on_the_negatives_in_folds(data, negatives, tmp_path):
    """The score knn does not read negatives, so leaving them out changes none of its values."""
    fit(data, tmp_path, "--background", negatives, "--score", "knn", "--reject", 0.8)
    model = rcd_mm.load(tmp_path)
    assert model.assessment.unknown_photos == 60
    assert model.assessment.unknown_photos_rejected == pytest.approx(rejected(model, negatives.glob("*/*")))
    assert model.assessment.unknown_photos_rejected >= 0.8


def test_fit_rejects_the_share_of_new_photos_and_says_the_cost(rejecting):
    model, rng = rcd_mm.load(rejecting[0]), np.random.default_rng(2)
    assessment, share = model.assessment, rejected(model, [photo(PALE_RED, rng) for _ in range(100)])
    assert share >= 0.8
    assert assessment.rejection_low <= share <= assessment.rejection_high
    assert assessment.accepted < 0.9
    assert f"That costs {1 - assessment.accepted:.0%} of the photos of known classes" in rejecting[1]


def test_an_update_keeps_the_share_until_a_level_replaces_it(rejecting, tmp_path):
    kept = rcd_mm.update(rejecting[0], remove="blue", out=tmp_path / "kept").after
    replaced = rcd_mm.update(rejecting[0], accept=0.95, out=tmp_path / "replaced").after
    assert replaced.unknown_photos_rejected < 0.9 <= kept.unknown_photos_rejected


def test_a_folder_of_no_class_is_scored_as_by_a_model_that_never_saw_it(data, tmp_path, monkeypatch):
    # Each fit would choose by itself whether to learn the blank images.
    monkeypatch.setattr(rcd_mm.KernelClassifier, "_rejecting", lambda self, blanks, plain: plain)
    negatives = write_colours(tmp_path / "negatives", 10, {"pale": PALE_RED, "yellow": (200, 200, 60)}, seed=1)
    fit(data, tmp_path / "both", "--background", negatives)
    fit(data, tmp_path / "one", "--background", negatives / "yellow")
    stated = rcd_mm.load(tmp_path / "both").classifier.decision.calibration.unknown_scores[:10]
    unseen = [each.score for each in rcd_mm.load(tmp_path / "one").predict(negatives.glob("pale/*"))]
    assert sorted(stated.tolist()) == pytest.approx(sorted(unseen), abs=1e-3)

    taught = rcd_mm.update(tmp_path / "one", background=negatives, out=tmp_path / "taught").model
    assert taught.classes == list(KNOWN)
    assert len(taught.classifier.decision.calibration.unknown_groups.unique()) == 2


def test_calibrate_measures_on_new_photos_and_an_update_keeps_them(data, negatives, tmp_path):
    fit(data, tmp_path / "model")
    assert "needs at least 4 photos of no class" in refusal("calibrate", tmp_path / "model", "--reject", 0.8)
    assert "That costs" in rcd("calibrate", tmp_path / "model", "--background", negatives, "--reject", 0.8).said
    site = write_colours(tmp_path / "site", 20, seed=3)
    for model in (
        rcd_mm.load(tmp_path / "model"),
        rcd_mm.calibrate(tmp_path / "model", site, out=tmp_path / "at_site"),
        rcd_mm.update(tmp_path / "model", remove="blue", out=tmp_path / "updated").model,
    ):
        assert model.assessment.unknown_photos == 60
        assert model.assessment.unknown_photos_rejected == pytest.approx(rejected(model, negatives.glob("*/*")))
        assert model.assessment.unknown_photos_rejected >= 0.8
    assert rcd_mm.calibrate(tmp_path / "model", undo=True).assessment.unknown_photos == 0

    write_colours(site, 5, {"unknown": PALE_RED}, seed=4)
    assert rcd_mm.calibrate(tmp_path / "model", site).assessment.unknown_photos == 5


def test_an_update_says_when_it_drops_the_photos_that_measured_the_rejection(data, tmp_path):
    fit(data, tmp_path / "model")
    measuring = write_colours(tmp_path / "measuring", 10, {"pale": PALE_RED}, seed=1)
    rcd_mm.calibrate(tmp_path / "model", background=measuring)
    for path in sorted(measuring.glob("*/*"))[2:]:
        path.unlink()
    result = rcd_mm.update(tmp_path / "model", background=measuring, out=tmp_path / "taught")
    assert (result.before.unknown_photos, result.after.unknown_photos) == (10, 2)
    assert any("2 of the 10 photos of no class" in note for note in result.notes)


def test_a_model_without_a_threshold_says_so_though_it_has_a_share_to_reject(negatives, tmp_path):
    one_a_class = write_colours(tmp_path / "data", 1)
    assert "has no threshold" in fit(one_a_class, tmp_path / "model", "--background", negatives, "--reject", 0.8).said


def test_photos_that_the_model_learnt_do_not_count_as_new(rejecting, negatives, tmp_path):
    again = rcd_mm.calibrate(rejecting[0], background=negatives, reject=0.9, out=tmp_path)
    assert again.threshold == rcd_mm.load(rejecting[0]).threshold


def test_a_network_is_measured_on_photos_that_it_cannot_learn_from(data, negatives, tmp_path):
    rcd("fit", data, "--out", tmp_path, *QUICK, "--background", negatives, "--reject", 0.7)
    model = rcd_mm.load(tmp_path)
    assert model.assessment.unknown_photos_rejected == pytest.approx(rejected(model, negatives.glob("*/*")))
    assert model.assessment.unknown_photos_rejected >= 0.7


@pytest.mark.parametrize(
    ("options", "words"),
    [((0.9,), "at least 9 photos of no class"), ((80,), "below 1"), ((0.9, "--accept", 0.9), "only one of them")],
)
def test_a_share_that_cannot_be_met_is_refused(options, words, data, tmp_path):
    assert words in refusal("fit", data, "--out", tmp_path, *TINY, "--reject", *options)


def test_photos_of_no_class_stop_measuring_once_their_class_is_taught(data, negatives, tmp_path):
    fit(data, tmp_path / "model")
    level = rcd_mm.calibrate(tmp_path / "model", background=negatives, reject=0.8).threshold.level
    other = write_colours(tmp_path / "other", 20, {"yellow": (200, 200, 60)}, seed=5)
    assert rcd_mm.update(tmp_path / "model", other, out=tmp_path / "yellow").after.unknown_photos == 60
    theirs = write_colours(tmp_path / "theirs", 40, {"pale": PALE_RED}, seed=5)
    taught = rcd_mm.update(tmp_path / "model", theirs, out=tmp_path / "pale")
    assert (taught.after.unknown_photos, taught.model.threshold.level) == (0, level)
    assert any("look like the new 'pale', so none does now" in note for note in taught.notes)


def test_a_level_that_outlasts_its_share_to_reject_is_exact_only_on_other_photos(data, negatives, tmp_path):
    model, site = tmp_path / "model", write_colours(tmp_path / "site", 20, seed=3)
    fit(data, model, "--background", negatives)
    level = rcd_mm.calibrate(model, site, reject=0.9).threshold.level
    kept = rcd_mm.update(model, remove="unknown", out=model, overwrite=True).model.threshold
    assert (kept.level, kept.exact, kept.also_chose) == (level, False, "level")
    assert not rcd_mm.update(model, remove="blue", out=tmp_path / "again").model.threshold.exact
    assert rcd_mm.calibrate(model, write_colours(tmp_path / "other", 20, seed=4)).threshold.exact


def test_an_update_says_that_a_new_class_was_learnt_as_negatives(rejecting, tmp_path):
    theirs = write_colours(tmp_path / "theirs", 40, {"pale": PALE_RED}, seed=5)
    notes = rcd_mm.update(rejecting[0], theirs, accept=0.9, out=tmp_path / "pale").notes
    assert any("learns to reject" in note and "the new 'pale'" in note for note in notes)
