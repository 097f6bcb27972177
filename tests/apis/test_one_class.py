"""A model of one class, as inspection needs it."""

import shutil

import httpx
import numpy as np
import pytest

import rcd_mm
from rcd_runtime import load
from rcd_runtime.data.check import check_data
from tests.apis.commands import QUICK, TINY, rcd, refusal
from tests.reviewing.scene import finish_reading
from tests.runtime.data.layouts import write_folders
from tests.runtime.server.test_server import running


@pytest.fixture(scope="module")
def red(colours, tmp_path_factory):
    """Fitted on a plain folder."""
    folder = tmp_path_factory.mktemp("one_class") / "model"
    said = rcd("fit", colours / "old/red", "--out", folder, *TINY).said
    assert "as photos of one class, 'red'" in said
    assert "1 class, trained on" in said
    assert "rcd compare" not in said
    return folder


def accepted(model, folder):
    return np.mean([each.known for each in load(model).predict(folder)])


def test_it_accepts_its_class_and_claims_nothing_that_it_cannot_tell(red, colours):
    assert accepted(red, colours / "old/red") >= 0.9
    assert accepted(red, colours / "old/blue") == 0
    found = rcd_mm.load(red).assessment
    assert (found.verdict, found.photos) == ("not measured", 19)
    assert {found.accuracy, found.classes[0].accuracy, found.wrong_among_accepted, found.rejection} == {None}
    text = " ".join((red / "assessment.txt").read_text().split())
    for words in ("no accuracy", "always 1 and means nothing", "estimates nothing", "Only photos of bad parts"):
        assert words in text


def test_one_class_folder_gives_the_same_model_and_photos_of_no_class_give_it_a_verdict(red, colours, tmp_path):
    shutil.copytree(colours / "old/red", tmp_path / "data/red")
    rcd("fit", tmp_path / "data", "--out", tmp_path / "same", *TINY)
    assert rcd_mm.load(tmp_path / "same").threshold_value == pytest.approx(rcd_mm.load(red).threshold_value, abs=1e-4)
    shutil.copytree(colours / "old/blue", tmp_path / "data/red/unknown")
    rcd("fit", tmp_path / "data/red", "--out", tmp_path / "taught", *TINY)
    rcd("calibrate", red, "--background", colours / "old/blue", "--out", tmp_path / "measured")
    for name in ("taught", "measured"):
        found = rcd_mm.load(tmp_path / name).assessment
        assert (found.verdict, found.unknown_photos, found.rejection) == ("good", 20, 1)


def test_the_other_commands_take_it(red, colours, tmp_path):
    assert "ACC is always 1" in rcd("evaluate", red, colours / "old", "--out", tmp_path / "results").said
    rcd("report", tmp_path / "results", "--out", tmp_path / "report.html")
    assert "ACC is always 1" in (tmp_path / "report.html").read_text()
    options = "--train", colours / "old/red", "--out", tmp_path / "why.png"
    said = rcd("explain", red, colours / "old/red/0.png", *options).said
    assert "The answer is 'red'" in said
    assert "chance" not in said
    rcd("export", red, tmp_path / "model.onnx")
    ours, theirs = (
        [each.verdict for each in load(at).predict(colours / "old")] for at in (red, tmp_path / "model.onnx")
    )
    assert ours == theirs


def test_the_server_and_the_review_take_it(red, colours, tmp_path):
    with running(red) as client:
        (answer,) = client.post("/predict", content=(colours / "old/red/0.png").read_bytes()).json()
    assert answer["prediction"] == "red"
    files = {"train": colours / "old/red", "decisions": tmp_path / "decisions.csv", "out": tmp_path / "new"}
    with (
        rcd_mm.review(red, colours / "old/blue", open_browser=False, wait=False, **files) as review,
        httpx.Client(base_url=review.url, trust_env=False) as client,
    ):
        finish_reading(client)
        assert client.get("api/model").json()["assessment"]["accuracy"] is None


def test_an_update_adds_a_second_class_and_takes_it_away(red, colours, tmp_path):
    shutil.copytree(colours / "old/blue", tmp_path / "more/blue")
    grown = rcd_mm.update(red, tmp_path / "more", out=tmp_path / "two")
    assert (grown.model.classes, grown.before.accuracy, grown.after.accuracy) == (["red", "blue"], None, 1)
    rcd("update", tmp_path / "two", "--remove", "blue", "--out", tmp_path / "one")
    assert accepted(tmp_path / "one", colours / "old/blue") == 0


@pytest.mark.parametrize("command", ["evaluate", "calibrate", "update"])
def test_a_plain_folder_of_another_name_is_not_guessed_at(red, colours, tmp_path, command):
    assert "outside class folders" in refusal(command, red, colours / "old/blue", "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (QUICK, "Only the kernel method"),
        ((*TINY, "--finetune"), "Only the kernel method"),
        ((*TINY, "--score", "msp"), "compares classes"),
        ((*TINY, "--max-error", 0.2), "concerns wrong classes"),
    ],
)
def test_what_needs_two_classes_says_so(colours, tmp_path, options, words):
    assert words in refusal("fit", colours / "old/red", "--out", tmp_path, *options)


def test_one_class_ranks_no_candidates(colours):
    assert "cannot rank" in refusal("compare", colours / "old/red")


@pytest.mark.parametrize(
    ("folder", "file"), [("train", None), ("images", None), ("unsorted", None), ("a", "0.txt"), ("a", "labels.xlsx")]
)
def test_a_folder_that_may_hold_several_classes_is_no_class(tmp_path, folder, file):
    write_folders(tmp_path, {folder: 2})
    if file:
        (tmp_path / folder / file).write_text("?")
    assert check_data(tmp_path / folder).errors
    assert not check_data(write_folders(tmp_path, {"good": 2}) / "good").errors
