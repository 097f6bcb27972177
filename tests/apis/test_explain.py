import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.stats import percentileofscore

import rcd_mm
from rcd_mm.inspection.explanation import score_percentile, verdict_in_words
from rcd_mm.inspection.inspector import ModelInspector
from tests.apis.commands import TINY, rcd, refusal
from tests.apis.conftest import OLD
from tests.tiny import photo, write_class


@pytest.fixture(scope="module")
def model(old_model):
    return rcd_mm.load(old_model)


@pytest.fixture
def new_red(tmp_path):
    photo(OLD["red"], np.random.default_rng(5)).save(tmp_path / "new red.png")
    return tmp_path / "new red.png"


@pytest.mark.parametrize("kind", ["old_model", "trained_network"])
def test_the_nearest_photos_are_found_by_digest_wherever_they_lie(kind, request, colours, new_red, tmp_path):
    model = rcd_mm.load(request.getfixturevalue(kind))
    moved = shutil.copytree(colours / "old", tmp_path / "moved")
    for path in list(moved.glob("*/*.png")):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    trained_on = model.classifier.provenance.training_images.tolist()
    files = sorted(moved.glob("*/*.png"))
    new, *old = ModelInspector(model).embed([new_red, *files])
    cosines = 1 - cdist([new.vector], [each.vector for each in old], "cosine")[0]
    wanted = [row for row in np.argsort(-cosines) if old[row].key in trained_on][:3]

    found = rcd_mm.explain(model, new_red, train=moved, neighbours=3)
    assert [each.path for each in found.neighbours] == [str(files[row]) for row in wanted]
    assert [each.similarity for each in found.neighbours] == pytest.approx(cosines[wanted], abs=1e-5)
    assert [each.label for each in found.neighbours] == [files[row].parent.name for row in wanted]
    assert found.prediction == model.predict(new_red)[0]
    assert new.prediction.score == pytest.approx(found.prediction.score, abs=1e-4)
    without = rcd_mm.explain(model, new_red, neighbours=3).neighbours
    assert without == ([replace(each, path=None) for each in found.neighbours] if kind == "old_model" else [])


def test_the_percentile_is_scipys(model):
    known, decision = model.calibration_scores, model.classifier.decision
    for score in (-1.0, known[0], known[7], known.mean(), 5.0):
        assert score_percentile(decision, score) == pytest.approx(percentileofscore(known, score, "mean"))


def test_the_words_give_each_verdict_with_its_reason(model, old_model, colours, new_red, tmp_path):
    known, unknown, seen = (
        rcd_mm.explain(model, path) for path in (new_red, colours / "new/amber/0.png", colours / "old/red/0.png")
    )
    assert known.words.startswith(
        f"The answer is 'red'. It scores higher than {known.percentile:.0f}% of known photos."
    )
    assert unknown.words.startswith("The answer is unknown")
    assert "lower than all 60 known photos" in unknown.words
    assert "the lowest 10%" in unknown.words
    assert ["trained on this very photo" in each.words for each in (known, seen)] == [False, True]

    capped = rcd_mm.calibrate(old_model, max_error=0.5, out=tmp_path / "capped")
    words = verdict_in_words(capped.classifier.decision, replace(known.prediction, verdict="unsure", confidence=0.55))
    assert words.startswith("The answer is unsure")
    assert "'red' is right is 55%" in words


def test_the_picture_shows_a_turned_photo_upright_and_cropped_as_the_model_sees_it(colours, tmp_path):
    rcd("fit", colours / "old", "--out", tmp_path / "m", "--resize", "crop", *TINY)
    upright = Image.new("RGB", (60, 240), "white")
    upright.paste("red", (0, 80, 60, 120))
    upright.paste("blue", (0, 120, 60, 160))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif, quality=98)
    seen = np.asarray(rcd_mm.explain(tmp_path / "m", tmp_path / "phone.jpg").regions.seen)
    assert seen[[2, -3], 16].ravel() == pytest.approx([255, 0, 0, 0, 0, 255], abs=12)


def test_the_command_writes_its_picture_and_replaces_no_other(old_model, colours, new_red, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Add --train DATA" in rcd("explain", old_model, new_red).said
    alone = Image.open("explanation.png").size
    assert f"red {colours / 'old/red'}" in rcd("explain", old_model, new_red, "--train", colours / "old").said
    assert Image.open("explanation.png").height > alone[1]
    assert "holds none of the photos" in rcd("explain", old_model, new_red, "--train", colours / "new").said

    before = new_red.read_bytes()
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    assert "rcd explain did not write" in refusal("explain", old_model, new_red, "--out", new_red)
    assert ".png" in refusal("explain", old_model, new_red, "--out", "model.json")
    assert "is a folder" in refusal("explain", old_model, tmp_path)
    assert "broken.jpg" in refusal("explain", old_model, "broken.jpg")
    assert "absent.jpg" in refusal("explain", old_model, "absent.jpg")
    assert new_red.read_bytes() == before

    Image.new("RGB", (9, 9)).save("explanation.png")
    assert "was changed after rcd explain wrote it" in refusal("explain", old_model, new_red)
    rcd("explain", old_model, new_red, "--overwrite")
    assert Image.open(shutil.copy("explanation.png", "without a record.png")).size == alone
    rcd("explain", old_model, new_red, "--out", "without a record.png")


def test_overwrite_replaces_no_photo(old_model, colours, new_red, tmp_path):
    def refused(asked, out, *options):
        before = out.read_bytes()
        said = refusal("explain", old_model, asked, "--out", out, "--overwrite", *options)
        assert out.read_bytes() == before
        return said

    train = shutil.copytree(colours / "old", tmp_path / "train")
    (tmp_path / "link.png").symlink_to(new_red)
    for out in (new_red, tmp_path / "link.png", train / "red/0.png"):
        assert "no option replaces a photo" in refused(new_red, out)

    # Under the name of an earlier picture, which --overwrite does reach.
    picture = train / "red/picture.png"
    rcd("explain", old_model, new_red, "--out", picture)
    assert "the photo to explain" in refused(picture, picture)
    assert "a training photo" in refused(new_red, picture, "--train", train)
    shutil.copy(train / "red/0.png", picture)
    assert "a training photo" in refused(new_red, picture)


def test_a_score_that_needs_the_pixels_is_answered_as_predict_does(trained_network, colours, tmp_path):
    for name, colour in OLD.items():
        write_class(tmp_path / "site" / name, colour, 7, np.random.default_rng(7))
    model = rcd_mm.calibrate(trained_network, tmp_path / "site", score="odin", out=tmp_path / "odin")
    files = sorted((colours / "new/cyan").iterdir())
    answers, expected = [each.prediction for each in ModelInspector(model).embed(files)], model.predict(files)
    assert answers == expected
