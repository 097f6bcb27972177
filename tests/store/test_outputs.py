"""Where `--out` names a file."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import rcd_mm
import rcd_runtime
from tests.apis.commands import csv_rows, rcd, refusal
from tests.test_docs import ROOT


@pytest.mark.parametrize("name", ["b.jpg", "B.JPEG", "scan", "model.onnx", "other/model.json", "link.csv"])
def test_predict_refuses_to_replace_a_photo_or_a_model(name, fitted, photos, tmp_path):
    shutil.copytree(fitted, tmp_path / "other")
    for copy in ("b.jpg", "B.JPEG", "scan"):
        shutil.copy(photos / "test/red/1.png", tmp_path / copy)
    shutil.copy(fitted / "model.safetensors", tmp_path / "model.onnx")
    (tmp_path / "link.csv").symlink_to("b.jpg")
    before = (tmp_path / name).read_bytes()
    assert "--out must name a file" in refusal(
        "predict", fitted, photos / "test/red/0.png", "--out", tmp_path / name, "--overwrite"
    )
    assert (tmp_path / name).read_bytes() == before


def test_a_link_is_written_through_and_the_mode_stays(fitted, photos, tmp_path):
    (tmp_path / "private.csv").touch(0o600)
    (tmp_path / "link.csv").symlink_to("private.csv")
    rcd("predict", fitted, photos / "test/red", "--out", tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink()
    assert len(csv_rows(tmp_path / "private.csv")) == 7
    assert stat.S_IMODE((tmp_path / "private.csv").stat().st_mode) == 0o600


def test_a_pipe_is_written_through(fitted, photos, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    rcd("predict", fitted, photos / "test/red", "--out", pipe)
    assert len(os.read(reader, 2**16).splitlines()) == 8
    assert pipe.is_fifo()
    os.close(reader)


def test_report_replaces_only_its_own_unchanged_page(fitted, photos, tmp_path):
    rcd("evaluate", fitted, photos, "--out", tmp_path / "results")
    (page := tmp_path / "index.html").write_text("<h1>My site</h1>")
    words = ["report", tmp_path / "results", "--out", page]
    assert "rcd report did not write" in refusal(*words)
    assert page.read_text() == "<h1>My site</h1>"
    rcd(*words, "--overwrite")
    page.write_bytes(edited := page.read_bytes() + b"<p>My conclusions</p>")
    assert "was changed after rcd report wrote it" in refusal(*words)
    assert page.read_bytes() == edited


@pytest.mark.onnx
def test_export_replaces_only_the_export_of_the_same_model_or_folder(own_model, tmp_path):
    released = ROOT / "tests/formats/format_2"
    file = Path(shutil.copy(released / "model.onnx", tmp_path))
    assert "rcd export did not write" in refusal("export", own_model, file)
    assert file.read_bytes() == (released / "model.onnx").read_bytes()
    rcd("export", released / "model", file)
    assert "holds another model" in refusal("export", own_model, file)
    rcd("export", own_model, file, "--overwrite")
    recalibrated = rcd_mm.calibrate(own_model, accept=0.5)
    rcd("export", own_model, file)
    assert rcd_runtime.load(file).id == recalibrated.id
