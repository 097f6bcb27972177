import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import rcd_mm
from tests.apis.commands import csv_rows, model_bytes, predicted, rcd, refusal
from tests.runtime.data.layouts import write_lines
from tests.tiny import KNOWN

WATCHED = """
import json, sys
from rcd_mm.cli import main
opened = []
def watch(event, arguments):
    if event == "open":
        opened.append(str(arguments[0]))
    elif event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit("It reached for the network.")
sys.addaudithook(watch)
main(["predict", "copied", "photos", "--out", "answers.json"])
print(json.dumps(opened))
"""


@pytest.fixture(scope="module")
def model(fitted):
    return rcd_mm.load(fitted)


@pytest.fixture(scope="module")
def paths(photos):
    return sorted((photos / "test").glob("*/*.png"))


def assert_same_answers(answers, expected):
    answers = [each if isinstance(each, dict) else vars(each) for each in answers]
    assert [each["prediction"] for each in answers] == [each.prediction for each in expected]
    assert [each["score"] for each in answers] == pytest.approx([each.score for each in expected], abs=1e-4)


def test_known_colours_get_their_class_and_low_scores_none(model, paths):
    answers = model.predict(paths)
    for path, answer in zip(paths, answers, strict=True):
        assert answer.path == str(path)
        assert answer.closest == path.parent.name or path.parent.name not in KNOWN
        assert answer.known == (answer.score >= model.threshold.value)
        assert answer.prediction == (answer.closest if answer.known else None)
        assert (answer.candidates[0], sorted(answer.candidates)) == (answer.closest, list(KNOWN))
    assert {answer.prediction for answer in answers} >= {None, "red"}


def test_singly_in_batches_and_from_memory_the_answers_are_the_same(model, paths):
    expected = model.predict(paths)
    images = [Image.open(path).copy() for path in paths]
    assert_same_answers([model.predict(str(path))[0] for path in paths], expected)
    assert_same_answers(model.predict(iter(paths), batch_size=4), expected)
    assert_same_answers(model.predict(images), expected)
    assert_same_answers(model.predict(np.stack(images)), expected)
    assert_same_answers(model.predict(images[0]) + model.predict(np.asarray(images[1])), expected[:2])
    assert model.predict([]) == []


def test_a_reader_may_refill_one_frame(model, paths, tmp_path):
    first, *others = images = [Image.open(path).copy() for path in paths]
    first.save(tmp_path / "pages.tiff", save_all=True, append_images=others)
    with Image.open(tmp_path / "pages.tiff") as pages:
        assert_same_answers(model.predict(ImageSequence.Iterator(pages)), model.predict(paths))

    def video(frame):
        for image in images:
            frame[:] = image
            yield frame

    assert_same_answers(model.predict(video(np.array(first))), model.predict(paths))


def test_evaluate_gives_the_same_answers(model, fitted, photos, tmp_path):
    metrics = json.loads(rcd("evaluate", fitted, photos, "--out", tmp_path, "--json").out)
    rows = csv_rows(tmp_path / "predictions.csv")
    answers = model.predict(photos / row["id"] for row in rows)
    assert [row["closest"] for row in rows] == [each.closest for each in answers]
    assert [float(row["score"]) for row in rows] == pytest.approx([each.score for each in answers], abs=1e-4)
    accepted = [each.known for each, row in zip(answers, rows, strict=True) if row["tier"] == "known"]
    assert 0 < metrics["accept_rate"] == np.mean(accepted) < 1


def test_two_copied_files_answer_in_a_new_process_without_network_or_training_data(
    model, fitted, photos, paths, tmp_path, monkeypatch
):
    shutil.copytree(photos / "test", tmp_path / "photos")
    (tmp_path / "copied").mkdir()
    for name in ("model.json", "model.safetensors"):
        shutil.copy(fitted / name, tmp_path / "copied")
    for variable in ("HOME", "HF_HOME", "RCD_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path / "nowhere"))
    run = subprocess.run([sys.executable, "-c", WATCHED], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert_same_answers(json.loads((tmp_path / "answers.json").read_text()), model.predict(paths))
    opened = [Path(path) for path in json.loads(run.stdout)]
    assert Path("copied/model.json") in opened
    assert not [path for path in opened if {photos, fitted, tmp_path / "nowhere"} & set(path.parents)]


def test_embed_gives_the_features_behind_the_logits(model, paths):
    layer = model.classifier.head.last_layer()
    logits = torch.from_numpy(model.embed(paths, batch_size=8)) @ layer.weight.T + layer.bias
    assert logits.amax(1).tolist() == pytest.approx([each.score for each in model.predict(paths)], abs=1e-4)
    with pytest.raises(rcd_mm.RCDError, match="must be uint8"):
        model.embed([np.zeros((8, 8, 3))])


@pytest.mark.parametrize("thing", [torch.zeros(3, 8, 8), None, 7, np.zeros((8, 8, 3)), io.StringIO("a"), [[b"a"]]])
def test_a_wrong_type_raises(model, thing):
    for answer in (model.predict, lambda thing: list(model.stream(iter([thing])))):
        with pytest.raises(rcd_mm.RCDError, match=r"uint8|binary mode"):
            answer(thing)


def test_bytes_open_files_and_unread_pil_images_answer_as_their_path(model, tmp_path):
    path, buffer = tmp_path / "large.jpg", io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(400, 600, 3), dtype=np.uint8)).save(path)
    buffer.write(path.read_bytes())
    (expected,) = model.predict(path)
    with path.open("rb") as file, Image.open(path) as unread:
        for image in (path.read_bytes(), bytearray(path.read_bytes()), buffer, file, unread):
            assert model.predict(image) == [replace(expected, path=None)]
    (answer,) = model.predict(io.BytesIO(b"a\nb"))
    assert (answer.verdict, answer.model_id) == ("error", model.id)


def test_the_three_formats_hold_the_same_rows(model, fitted, photos, paths, tmp_path):
    expected = model.predict(paths)
    as_json = predicted(fitted, photos / "test")
    assert "probabilities" not in as_json[0]
    for row, each in zip(as_json, expected, strict=True):
        assert {**row, "probabilities": None} == {**vars(each), "candidates": list(each.candidates)}

    outcome = rcd("predict", fitted, photos / "test", "--out", tmp_path / "new folder" / "answers.CSV")
    known = sum(each.known for each in expected)
    assert outcome.said.startswith(f"{known} known, {35 - known} unknown. Wrote")
    for row, each in zip(csv_rows(tmp_path / "new folder" / "answers.CSV"), expected, strict=True):
        assert list(row) == list(as_json[0])
        assert (row["path"], row["prediction"] or None, float(row["score"])) == (each.path, each.prediction, each.score)

    _, *lines = rcd("predict", fitted, photos / "test").out.splitlines()
    for line, each in zip(lines, expected, strict=True):
        path, prediction, score, threshold, closest, confidence = line.rsplit(maxsplit=5)
        assert float(confidence) == pytest.approx(each.confidence, abs=5e-4)
        assert (path, prediction, closest) == (each.path, each.prediction or "unknown", each.closest)
        assert [float(score), float(threshold)] == pytest.approx([each.score, each.threshold], rel=1e-6)


def test_an_unreadable_image_is_one_row_and_the_status_is_1(model, fitted, paths, tmp_path):
    given = [paths[0], write_lines(tmp_path / "page.jpg", ["<html>"]), tmp_path / "gone.jpg", paths[-1]]
    rows = predicted(fitted, *given, status=1)
    assert [row["path"] for row in rows] == list(map(str, given))
    assert_same_answers(rows[::3], model.predict(given[::3]))
    for row, cause in zip(rows[1:3], ("not an image", "no such file"), strict=True):
        assert cause in row["error"]
        assert (row["prediction"], row["known"], row["score"]) == (None, False, None)
    table = rcd("predict", fitted, *given, "--batch-size", 1, status=1)
    assert table.out.count("Error: Cannot read") == 2
    assert "2 unreadable" in table.err


def test_results_never_replace_a_photo_or_the_model(own_model, paths, tmp_path):
    (tmp_path / "inbox").mkdir()
    photo, before = Path(shutil.copy(paths[0], tmp_path / "inbox")), model_bytes(own_model)
    for target in (photo, own_model / "model.json", tmp_path):
        assert "--out must name a file" in refusal("predict", own_model, tmp_path / "inbox", "--out", target)
    assert (photo.read_bytes(), model_bytes(own_model)) == (paths[0].read_bytes(), before)


def test_mistakes_are_named(fitted, paths, tmp_path):
    assert "has no model.json" in refusal("predict", paths[0], fitted)
    assert "no images in" in refusal("predict", fitted, tmp_path)
    assert "device 'gpu'" in refusal("predict", fitted, paths[0], "--device", "gpu")
    assert "batch size" in refusal("predict", fitted, paths[0], "--batch-size", 0)
