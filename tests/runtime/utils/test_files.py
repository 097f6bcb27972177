"""Writing a file whole."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

from rcd_runtime.utils.files import replacing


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


def test_a_new_file_has_the_mode_of_any_other(tmp_path):
    (tmp_path / "other").touch()
    with replacing(tmp_path / "new"):
        pass
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_device_is_handed_to_the_writer_itself():
    terminal, device = os.openpty()
    with replacing(os.ttyname(device)) as partial:
        partial.write_text("answer")
    assert os.read(terminal, 9) == b"answer"
    assert stat.S_ISCHR(os.stat(os.ttyname(device)).st_mode)
    os.close(device)
    os.close(terminal)
