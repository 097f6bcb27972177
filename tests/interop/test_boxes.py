import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from rcd_mm import RCDError

EXAMPLE = Path(__file__).parents[2] / "examples" / "detect_and_classify.py"
BOXES = [[0, 0, 48, 40], [60, 50, 108, 90]]


@pytest.fixture(scope="module")
def objects(model, photos):
    """The answers for a photo that the model accepts and for one that it rejects."""
    answers = model.predict(sorted(photos.glob("test/*/*.png")))
    return [max(answers, key=lambda answer: answer.score), min(answers, key=lambda answer: answer.score)]


@pytest.fixture(scope="module")
def scene(objects):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(100, 120, 3), dtype=np.uint8))
    for answer, box in zip(objects, BOXES, strict=True):
        picture.paste(Image.open(answer.path), box[:2])
    return picture


def scores(answers):
    return pytest.approx([answer.score for answer in answers], abs=1e-5)


@pytest.mark.parametrize("form", [list, np.array, lambda boxes: torch.tensor(boxes).float().requires_grad_() + 0.3])
def test_each_box_is_answered_as_its_own_photo(form, model, scene, objects):
    answers = model.predict_boxes(scene, form(BOXES))
    assert [answer.prediction for answer in answers] == [objects[0].closest, None]
    assert [answer.score for answer in answers] == scores(objects)


def test_the_margin_grows_a_box_up_to_the_edge(model, scene):
    answers = model.predict_boxes(scene, BOXES, margin=0.5)
    crops = [scene.crop(box) for box in ((0, 0, 72, 60), (36, 30, 120, 100))]
    assert [answer.score for answer in answers] == scores(model.predict(crops))


def test_boxes_refer_to_the_upright_photo(model, scene, objects, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    scene.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "sideways.png", exif=exif)
    assert [answer.score for answer in model.predict_boxes(tmp_path / "sideways.png", BOXES)] == scores(objects)


def test_a_box_without_pixels_costs_only_its_own_answer(model, scene, objects):
    outside, flat, good = model.predict_boxes(scene, [[200, 200, 250, 250], [10, 10, 30, 10], BOXES[0]])
    assert "no pixels" in outside.error
    assert "no pixels" in flat.error
    assert good.prediction == objects[0].closest
    assert model.predict_boxes(scene, torch.zeros(0, 4)) == []


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0, 0, 48, 40, 0.9]], "N x 4"),
        ([[0, 0, np.nan, 40]], "finite"),
        ([[60, 50, 48, 40]], "not a width and a height"),
        ([[0.1, 0.1, 0.5, 0.9]], "shares of the image"),
    ],
)
def test_other_box_formats_are_refused(boxes, message, model, scene):
    with pytest.raises(RCDError, match=message):
        model.predict_boxes(scene, boxes)


def test_the_example_reports_each_box(model, scene, objects, tmp_path, capsys):
    path = str(tmp_path / "scene.png")
    scene.save(path)
    runpy.run_path(str(EXAMPLE))["report"](model, lambda photo: BOXES, [path], margin=0)
    assert capsys.readouterr().out.splitlines() == [
        f"{path}  {BOXES[0]}  {objects[0].closest}",
        f"{path}  {BOXES[1]}  unknown (closest: {objects[1].closest})",
    ]
