"""Inputs that could hang a command or exhaust its memory."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from rcd_runtime.data.check import check_data
from rcd_runtime.images import decoding as images
from tests.apis.commands import predicted
from tests.apis.conftest import fitted  # noqa: F401
from tests.runtime.data.layouts import write_folders, write_image


def test_a_pipe_named_like_a_photo_is_an_error_row(fitted, tmp_path):  # noqa: F811
    write_folders(tmp_path, {"cat": 1, "dog": 1})
    os.mkfifo(tmp_path / "cat" / "z.jpg")
    photo, pipe = predicted(fitted, tmp_path / "cat", status=1)
    assert (photo["error"], pipe["error"]) == (
        None,
        f"Cannot read {pipe['path']}: it is a pipe or a device, not a file.",
    )
    assert list(check_data(tmp_path).unreadable) == ["cat/z.jpg"]


def test_a_pipe_from_the_shell_is_read(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, write_image(tmp_path / "a.png").read_bytes())
    os.close(writer)
    assert images.load_image(f"/dev/fd/{reader}").tobytes() == images.load_image(tmp_path / "a.png").tobytes()
    os.close(reader)


@pytest.mark.parametrize(("cap", "at_once"), [(100, 1), (24 * 16 * 2, 2)])
def test_threads_together_decode_no_more_pixels_than_the_cap(cap, at_once, tmp_path, monkeypatch):
    inside, counts, to_rgb = set(), [], images.to_rgb

    def slowly(*arguments, **options):
        inside.add(threading.get_ident())
        time.sleep(0.05)
        counts.append(len(inside))
        inside.remove(threading.get_ident())
        return to_rgb(*arguments, **options)

    monkeypatch.setattr(images, "PIXELS_AT_ONCE", cap)
    monkeypatch.setattr(images, "to_rgb", slowly)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(images.load_image, [write_image(tmp_path / "a.png")] * 6))
    assert max(counts) <= at_once


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "CMYK"])
def test_converting_in_strips_equals_converting_at_once(mode):
    pixels = np.random.default_rng(0).integers(256, size=(600, 9, 4), dtype=np.uint8)
    image = Image.fromarray(pixels).convert(mode)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    assert images.load_image(image).tobytes() == expected.tobytes()
