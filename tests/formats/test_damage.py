"""A model folder that was damaged, edited or written by a later version gets one line, and never a wrong answer."""

import json
import random
from contextlib import suppress

import pytest

import rcd_mm
from tests.apis.commands import model_bytes, predicted, rcd, refusal


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.json", lambda path: path.unlink(), "has no model.json"),
        ("model.json", cut_short, "model.json is damaged"),
        ("model.json", lambda path: path.write_text("[]"), "model.json is damaged"),
        ("model.safetensors", lambda path: path.unlink(), "has no model.safetensors"),
        ("model.safetensors", cut_short, "model.safetensors is damaged"),
        ("model.safetensors", flip_a_bit, "model.safetensors is damaged"),
        ("model.safetensors", lambda path: path.write_text("version git-lfs"), "Copy both files again"),
    ],
)
def test_a_damaged_file_is_named(name, damage, message, folder, pinned):
    damage(folder / name)
    assert message in refusal("predict", folder, pinned / "photos")


def test_the_weights_of_another_calibration_are_refused(folder, pinned):
    rcd("calibrate", folder, "--accept", 0.5)
    (folder / "model.json").write_bytes(model_bytes(pinned / "model")[0])
    assert "belongs to another model" in refusal("predict", folder, pinned / "photos")


def test_every_command_says_to_upgrade_for_a_newer_format(folder, pinned):
    (folder / "model.json").write_text('{"format_version": 3}')
    photos = pinned / "photos"
    for command, argument in {"predict": photos, "evaluate": photos, "calibrate": photos, "export": "a.onnx"}.items():
        assert "its format is 3, and this version reads up to 2. Upgrade" in refusal(command, folder, argument)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda it: it["threshold"].update(level=0.9), "`rcd calibrate` changes the level"),
        (lambda it: it.update(threshold=None), "was edited"),
        (lambda it: it["pipeline"][0].update(short_side=64), "was edited"),
        (lambda it: it["model"]["data_preprocessor"].update(mean=[0, 0, 0]), "was edited"),
        (lambda it: it["model"]["head"].update(num_classes=4), "is damaged"),
        (lambda it: it.pop("record"), "is damaged"),
        (lambda it: it["classes"].append("red"), "must name 3 different classes"),
        (lambda it: it.update(classes="abc"), "damaged at classes"),
        (lambda it: it.update(classes=["a", "", "c"]), "damaged at classes.1"),
    ],
)
def test_an_edit_that_would_change_the_answers_is_refused(edit, message, description, folder, pinned):
    edit(description)
    (folder / "model.json").write_text(json.dumps(description))
    assert message in refusal("predict", folder, pinned / "photos")


def test_classes_may_be_renamed_in_an_editor_that_reformats_the_file(description, folder, pinned):
    description["classes"][0] = "青"
    text = json.dumps(description, indent="\t", sort_keys=True, ensure_ascii=False).replace(": 1.0", ": 1")
    (folder / "model.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (before,), (after,) = (predicted(model, pinned / "photos/blue/0.png") for model in (pinned / "model", folder))
    assert (after["prediction"], after["score"]) == ("青", before["score"])


def test_no_wrong_character_changes_a_score(folder, pinned):
    def answer():
        (only,) = rcd_mm.load(folder).predict(pinned / "photos/grey/0.png")
        return only.score, only.threshold

    text, expected, rng = (folder / "model.json").read_text(), answer(), random.Random(0)
    for position in rng.sample([at for at, char in enumerate(text) if char.isalnum()], 60):
        (folder / "model.json").write_text(text[:position] + rng.choice("013a") + text[position + 1 :])
        with suppress(rcd_mm.RCDError):
            assert answer() == expected
