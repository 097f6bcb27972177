"""The rule for replacing a file, alone and as `predict --out` applies it."""

import os
import shutil
from pathlib import Path

import pytest

from rcd_runtime import RCDError
from rcd_runtime.cli import predict
from rcd_runtime.utils.outputs import OutputKind, check_output, writing_output
from tests.apis.commands import csv_rows, rcd, refusal
from tests.runtime.brightness import Brightness, png

NOTES, PLANS = (OutputKind(f"rcd {name}", lambda file: False) for name in ("notes", "plans"))
PREDICT = ("predict", "m", "inbox", "--out")


@pytest.fixture(autouse=True)
def _inbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(predict, "load", lambda *_: Brightness())
    Path("inbox").mkdir()
    for level in (9, 90, 200):
        Path(f"inbox/{level}.png").write_bytes(png(level))


def write(name, text, kind=NOTES, **options):
    with writing_output(Path(name), kind, **options) as partial:
        partial.write_text(text)


@pytest.mark.parametrize("name", ["a.txt", "é" * 125])
def test_an_output_is_replaced_by_its_own_command_alone(name):
    write(name, "first"), write(name, "second")
    with pytest.raises(RCDError, match="which rcd notes wrote"):
        write(name, "third", PLANS)
    assert Path(name).read_text() == "second"


def test_a_file_that_appears_during_the_work_is_kept():
    with pytest.raises(RCDError, match="did not write"), writing_output(Path("a.txt"), NOTES):
        Path("a.txt").write_text("mine")
    assert (Path("a.txt").read_text(), sorted(os.listdir())) == ("mine", ["a.txt", "inbox"])


def test_the_earlier_output_stays_ours_if_a_kill_keeps_the_new_one_from_its_place():
    write("a.txt", "first"), write("a.txt", "second")
    Path("a.txt").write_text("first")
    check_output(Path("a.txt"), NOTES)


@pytest.mark.parametrize(
    ("name", "text"),
    [("labels.csv", "path,label\na.jpg,cat\n"), ("split.json", '{"known": ["cat"]}'), ("list.json", "[\n]")],
)
def test_predict_replaces_a_users_file_only_when_told_to(name, text):
    Path(name).write_text(text)
    assert "pass --overwrite" in refusal(*PREDICT, name)
    assert Path(name).read_text() == text
    rcd(*PREDICT, name, "--overwrite")
    assert "200.png" in Path(name).read_text()


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.txt"])
def test_predict_may_run_again_until_a_line_is_deleted(name):
    rcd(*PREDICT, name), rcd(*PREDICT, name)
    first, _, *rest = Path(name).read_bytes().splitlines(keepends=True)
    Path(name).write_bytes(b"".join([first, *rest]))
    assert "was changed after rcd predict wrote it" in refusal(*PREDICT, name)


@pytest.mark.parametrize("style", ["csv", "json", "table"])
def test_answers_without_a_record_are_known_by_their_contents(style):
    Path("inbox/0 two  spaces, \u732b.png").write_bytes(png(green=99))
    Path(os.fsdecode(b"inbox/\xff.png")).write_bytes(png(blue=99))
    Path("inbox/0.png").write_bytes(b"")
    printed = rcd("predict", "m", "inbox", "--format", style, status=1).out.encode()
    for edited in (printed.replace(b"green", b"blue", 1), printed + b"checked\n", printed[:-9]):
        Path(f"a.{style}").write_bytes(edited)
        assert "did not write" in refusal(*PREDICT, f"a.{style}")
    Path(f"a.{style}").write_bytes(printed)
    rcd(*PREDICT, f"a.{style}", status=1)


def test_a_correction_that_a_resumed_run_kept_is_still_protected():
    rcd(*PREDICT, "a.csv")
    Path("a.csv").write_bytes(Path("a.csv").read_bytes().replace(b",red,", b",blue,", 1))
    rcd(*PREDICT, "a.csv", "--resume")
    assert "was changed" in refusal(*PREDICT, "a.csv")
    assert csv_rows("a.csv")[0]["prediction"] == "blue"


def test_a_correction_that_is_made_during_a_resumed_run_is_kept(monkeypatch):
    rcd(*PREDICT, "a.csv")
    corrected = Path("a.csv").read_bytes().replace(b",red,", b",blue,", 1)
    Path("inbox/new.png").write_bytes(png(99))
    run = Brightness.run
    with monkeypatch.context() as patch:
        patch.setattr(Brightness, "run", lambda *arguments: Path("a.csv").write_bytes(corrected) and run(*arguments))
        assert "was changed" in refusal(*PREDICT, "a.csv", "--resume")
    assert Path("a.csv").read_bytes() == corrected
    assert "4 of 4 photos are answered" in rcd(*PREDICT, "a.csv", "--resume").err
    assert [row["prediction"] for row in csv_rows("a.csv")] == ["blue", "", "red", "red"]


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.txt"])
def test_predict_may_run_again_with_another_model_or_format_and_on_a_copy(name, monkeypatch):
    rcd(*PREDICT, name, "--resume")
    shutil.copy(name, f"copy of {name}")
    monkeypatch.setattr(predict, "load", lambda *_: Brightness("second"))
    for out in (name, f"copy of {name}"):
        rcd(*PREDICT, out), rcd(*PREDICT, out, "--format", "csv")
        assert {row["model_id"] for row in csv_rows(out)} == {"second"}


@pytest.mark.parametrize("name", ["inbox/9.png", "m.onnx", "m.onnx.data", "model.json", "epoch_1.pth", "inbox"])
def test_overwrite_does_not_reach_a_photo_a_model_or_a_folder(name):
    Path(name).touch()
    assert "--out must name a file" in refusal(*PREDICT, name, "--overwrite")
