import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.torch_version import TorchVersion

import rcd_mm
import rcd_runtime
from rcd_mm.store.model_folder import load_model, save_model
from tests.apis.commands import rcd, refusal
from tests.exporting.photos import assert_same_answers, write_awkward_photos, write_odd_exif
from tests.interop.stock import random_classifier, save_stock, stock_config
from tests.tiny import KNOWN, SIDE, UNKNOWN, photo

onnxruntime = pytest.importorskip("onnxruntime")
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def exported(fitted, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    assert f"squeeze each photo with `photo.resize(({SIDE}, {SIDE}))`" in rcd("export", fitted, path, "--plain").out
    return path


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(model, image, script=ROOT / "examples" / "onnx_predict.py"):
        monkeypatch.setattr(sys, "argv", ["onnx_predict.py", str(model), str(image)])
        runpy.run_path(str(script))
        name, score = capsys.readouterr().out.split()
        return name, float(score)

    return run


def assert_decides_as_the_model(path, model, images):
    answers = model.predict(images)
    session = onnxruntime.InferenceSession(path)
    for rows in (slice(None), slice(1)):
        labels, scores, logits = session.run(["prediction", "score", "logits"], {"images": images[rows]})
        assert (labels.dtype, scores.dtype, logits.dtype) == (np.int64, np.float64, np.float32)
        assert labels.tolist() == [model.classes.index(each.closest) if each.known else -1 for each in answers[rows]]
        assert [model.classes[index] for index in logits.argmax(1)] == [each.closest for each in answers[rows]]
        assert scores == pytest.approx([each.score for each in answers[rows]], abs=1e-4)
    return answers


def squares(side):
    rng = np.random.default_rng(0)
    return np.stack([photo(colour, rng, (side, side)) for colour in [*(KNOWN | UNKNOWN).values()] * 5])


@pytest.mark.onnx
def test_one_file_decides_as_the_model_does_at_any_batch_size(exported, fitted):
    model = rcd_mm.load(fitted)
    assert {each.known for each in assert_decides_as_the_model(exported, model, squares(SIDE))} == {True, False}
    stored = onnxruntime.InferenceSession(exported).get_modelmeta().custom_metadata_map
    expected = {
        "classes": list(KNOWN),
        "threshold": model.threshold.value,
        "image_size": [SIDE, SIDE],
        "short_side": SIDE,
    }
    assert {key: json.loads(stored[key]) for key in expected} == expected
    assert list(exported.parent.glob("[!.]*")) == [exported]
    assert str(ROOT).encode() not in exported.read_bytes()


@pytest.mark.onnx
def test_the_default_file_takes_a_photo_of_any_shape_from_the_example_as_the_model_does(fitted, run_example, tmp_path):
    assert "images of any size" in rcd("export", fitted, exported := tmp_path / "model.onnx").out
    assert onnxruntime.InferenceSession(exported).get_outputs()[-1].name == "verdict"
    rng, model, exif = np.random.default_rng(0), rcd_mm.load(fitted), Image.Exif()
    sizes = [(400, 300), (300, 400), (35, 32), (35, 32), (20, 27), (640, 360), (50, 40), (40, 50)]
    paths = write_odd_exif(tmp_path)
    for orientation, size in enumerate(sizes, 1):
        exif[ExifTags.Base.Orientation] = orientation
        image = photo(KNOWN["red"], rng, size)
        image.paste(UNKNOWN["grey"], (0, 0, size[0] // 2, size[1] // 3))
        image.save(tmp_path / f"{orientation}.jpg", exif=exif)
        paths.append(tmp_path / f"{orientation}.jpg")
    for path, answer in zip(paths, model.predict(paths), strict=True):
        assert run_example(exported, path) == (answer.prediction or "unknown", pytest.approx(answer.score, abs=1e-4))


@pytest.mark.onnx
def test_the_runtime_answers_from_a_plain_file_as_the_model_does(exported, fitted, tmp_path):
    paths = write_awkward_photos(tmp_path)
    assert_same_answers(rcd_runtime.load(exported).predict(paths), rcd_mm.load(fitted).predict(paths))


@pytest.mark.onnx
def test_a_cropping_model_of_the_first_release_exports(run_example, tmp_path):
    folder, paths = ROOT / "tests/formats/format_1/model", write_awkward_photos(tmp_path)
    file = tmp_path / "model.onnx"
    assert "shorter side to" in rcd("export", folder, file, "--plain").out
    model, turned = rcd_mm.load(folder), write_odd_exif(tmp_path)[0]
    assert_same_answers(rcd_runtime.load(file).predict(paths), model.predict(paths))
    rcd("export", folder, file, "--portable")
    assert run_example(file, turned)[1] == pytest.approx(model.predict(turned)[0].score, abs=1e-4)


@pytest.mark.onnx
def test_an_adopted_model_keeps_its_padding_in_a_plain_file_that_names_its_steps(photos, tmp_path):
    pipeline = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=30), dict(type="PackInputs")]
    cfg = stock_config(pipeline=pipeline, data_preprocessor=dict(mean=[9, 8, 7], std=[50, 60, 70], pad_size_divisor=16))
    model = rcd_mm.adopt(*save_stock(tmp_path, cfg, random_classifier(cfg)), photos / "test", tmp_path / "model")
    outcome = rcd("export", tmp_path / "model", tmp_path / "model.onnx", "--plain")
    assert "(LoadPhoto, Resize)." in outcome.out
    assert_decides_as_the_model(tmp_path / "model.onnx", model, squares(30))


def test_mistakes_are_named(own_model, photos, tmp_path):
    assert "must end in .onnx" in refusal("export", own_model, own_model / "model.json")
    file = tmp_path / "model.onnx"
    assert "needs --data DATA" in refusal("export", own_model, file, "--int8")
    assert "--data serves only --int8" in refusal("export", own_model, file, "--data", photos)
    assert "--plain cannot apply" in refusal("export", own_model, tmp_path / "bundle", "--bundle", "--plain")
    assert "--bundle writes a folder" in refusal("export", own_model, file, "--bundle")
    assert "not empty, and is no bundle" in refusal("export", own_model, photos, "--bundle")
    assert "is no bundle" in refusal("export", own_model, own_model, "--bundle")
    rcd("calibrate", own_model, photos / "test", "--score", "odin")
    assert "cannot express the score odin" in refusal("export", own_model, tmp_path / "model.onnx")
    assert "cannot express" in refusal("export", own_model, tmp_path / "bundle", "--bundle")
    assert list(tmp_path.iterdir()) == [own_model]


def test_an_old_torch_is_named(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.7.1"))
    assert "needs torch 2.8 or later" in refusal("export", fitted, tmp_path / "model.onnx")


def test_scores_that_float32_cannot_tell_apart_stay_in_float64(trained_network, photos, tmp_path):
    classifier, description = load_model(trained_network)
    images = sorted(photos.glob("test/*/*.png"))
    best = rcd_mm.load(trained_network)
    logits = np.sort(best.run([best.prepare(image) for image in images]).logits)
    # A lead of 25 leaves the largest probability within 1e-10 of 1.
    for weight in classifier.head.fc.parameters():
        weight.data *= 25 / np.median(logits[:, -1] - logits[:, -2])
    save_model(classifier, tmp_path, description.origin)
    model = rcd_mm.calibrate(tmp_path, photos / "test", accept=0.7)
    rcd_mm.export(tmp_path, tmp_path / "model.onnx")
    ours, theirs = model.predict(images), rcd_runtime.load(tmp_path / "model.onnx").predict(images)
    assert sum(not each.known and np.float32(each.score) == np.float32(each.threshold) for each in ours) > 1
    # The photo whose score is the threshold may fall on either side.
    assert sum(one.verdict != other.verdict for one, other in zip(ours, theirs, strict=True)) <= 1
