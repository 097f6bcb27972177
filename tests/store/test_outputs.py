"""Where `--out` names a file."""

import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rcd_runtime.utils.files import replacing
from tests.apis.commands import csv_rows, rcd, refusal


@pytest.mark.parametrize("name", ["b.jpg", "B.JPEG", "scan", "model.onnx", "other/model.json", "link.csv"])
def test_predict_refuses_to_replace_a_photo_or_a_model(name, fitted, photos, tmp_path):
    shutil.copytree(fitted, tmp_path / "other")
    for copy in ("b.jpg", "B.JPEG", "scan"):
        shutil.copy(photos / "test/red/1.png", tmp_path / copy)
    shutil.copy(fitted / "model.safetensors", tmp_path / "model.onnx")
    (tmp_path / "link.csv").symlink_to("b.jpg")
    before = (tmp_path / name).read_bytes()
    assert "--out must name a file" in refusal("predict", fitted, photos / "test/red/0.png", "--out", tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


def test_two_writers_of_one_file_leave_one_whole_file(tmp_path):
    both_have_written = threading.Barrier(2)

    def write(text):
        with replacing(tmp_path / "x.csv") as partial, partial.open("w") as file:
            print(text, file=file, flush=True)
            both_have_written.wait()
            print(text, file=file)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, ["a" * 9, "b"]))
    assert (tmp_path / "x.csv").read_text().split() in (["a" * 9] * 2, ["b"] * 2)
    assert os.listdir(tmp_path) == ["x.csv"]


def test_a_link_is_written_through_and_the_mode_stays(fitted, photos, tmp_path):
    (tmp_path / "private.csv").touch(0o600)
    (tmp_path / "link.csv").symlink_to("private.csv")
    rcd("predict", fitted, photos / "test/red", "--out", tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink()
    assert len(csv_rows(tmp_path / "private.csv")) == 7
    assert stat.S_IMODE((tmp_path / "private.csv").stat().st_mode) == 0o600


def test_a_new_file_has_the_mode_of_any_other(tmp_path):
    (tmp_path / "other").touch()
    with replacing(tmp_path / "new"):
        pass
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_pipe_is_written_through(fitted, photos, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    rcd("predict", fitted, photos / "test/red", "--out", pipe)
    assert len(os.read(reader, 2**16).splitlines()) == 8
    assert pipe.is_fifo()
    os.close(reader)


def test_a_device_is_handed_to_the_writer_itself():
    terminal, device = os.openpty()
    with replacing(os.ttyname(device)) as partial:
        partial.write_text("answer")
    assert os.read(terminal, 9) == b"answer"
    assert stat.S_ISCHR(os.stat(os.ttyname(device)).st_mode)
    os.close(device)
    os.close(terminal)
