"""The image loader: formats and modes, the forms in which an image can be given, and its limits."""

import hashlib
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from rcd_mm.datasets import LoadPhoto, PackOpenSetInputs, load_image
from rcd_runtime.data.check import check_data
from rcd_runtime.data.samples import Sample
from rcd_runtime.images import decoding
from rcd_runtime.images.decoding import SHARES, Box, Crop, detached
from rcd_runtime.images.files import file_digest
from rcd_runtime.utils.errors import RCDError
from tests.apis.commands import predicted
from tests.apis.conftest import fitted  # noqa: F401
from tests.runtime.data.layouts import write_folders, write_image, write_png_header

COLOURS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [120, 120, 120]]], np.uint8)
PHOTO = Image.fromarray(COLOURS.repeat(32, axis=0).repeat(48, axis=1))
NOISE = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
TEXTURED = Image.fromarray(NOISE).resize((301, 203), Image.Resampling.BICUBIC)


def assert_quarters(image, expected=COLOURS, tolerance=0):
    assert (image.mode, image.size) == ("RGB", PHOTO.size)
    np.testing.assert_allclose(np.asarray(image)[16::32, 24::48].astype(int), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("image_format", "mode", "tolerance"),
    [
        ("JPEG", "RGB", 3),
        ("JPEG", "CMYK", 3),
        ("TIFF", "CMYK", 0),
        ("PNG", "RGBA", 0),
        ("PNG", "P", 0),
        ("GIF", "P", 0),
        ("BMP", "RGB", 0),
        ("TIFF", "RGB", 0),
        ("WEBP", "RGB", 5),
        ("AVIF", "RGB", 5),
        ("HEIF", "RGB", 5),
    ],
)
def test_formats_are_told_by_content(tmp_path, image_format, mode, tolerance):
    PHOTO.convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / "misnamed.JPG", image_format)
    assert_quarters(load_image(tmp_path / "misnamed.JPG"), tolerance=tolerance)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif", "heic"])
@pytest.mark.parametrize("as_pil", [False, True], ids=["path", "PIL image"])
def test_a_photo_taken_sideways_comes_upright_once(tmp_path, suffix, as_pil):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif.tobytes())
    with Image.open(path) as opened:
        source = opened if as_pil else path
        assert_quarters(load_image(load_image(source)), tolerance=5)
        assert LoadPhoto()({"img": source})["ori_shape"] == (64, 96)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_malformed_exif_is_passed_over(tmp_path, suffix):
    PHOTO.save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0not a table of tags")
    assert_quarters(load_image(tmp_path / f"a.{suffix}"), tolerance=5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_resizing_equals_the_documented_pillow_recipe(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    load_image(write_image(tmp_path / "noise.png", size=(301, 203))).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        image.draft("RGB", (40, 40))
        upright = ImageOps.exif_transpose(image).convert("RGB")
    expected = upright.resize([round(side * 40 / min(upright.size)) for side in upright.size], Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(load_image(tmp_path / "a.jpg", 40), expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "u1"), ("a.png", "<u2"), ("a.tiff", "<u2"), ("a.tiff", ">u2"), ("a.pgm", "<u2")]
)
def test_grey_levels_keep_their_brightness(tmp_path, name, dtype):
    levels = np.array([[0, 60, 128, 255]])
    Image.fromarray((levels * (np.iinfo(dtype).max // 255)).astype(dtype)).save(tmp_path / name)
    np.testing.assert_array_equal(load_image(tmp_path / name), np.stack([levels] * 3, axis=-1))


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGBA", (9, 9, 9, 0), {}, 255),
        ("RGBA", (0, 0, 0, 51), {}, 204),
        ("LA", (0, 51), {}, 204),
        ("P", 0, {"transparency": 0}, 255),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, 255),
    ],
)
def test_transparency_is_laid_on_white(tmp_path, mode, colour, options, expected):
    Image.new(mode, (4, 4), colour).save(tmp_path / "a.png", **options)
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == (expected,) * 3


def test_arrays_and_pil_images_are_read_and_left_unchanged():
    assert_quarters(load_image(np.asarray(PHOTO)))
    assert_quarters(load_image(np.asarray(PHOTO.convert("RGBA"))))
    assert_quarters(load_image(np.asarray(PHOTO)[..., :1]), COLOURS[..., :1].repeat(3, axis=-1))
    own = PHOTO.copy()
    own.info["comment"] = "mine"
    assert_quarters(load_image(own))
    assert own.info == {"comment": "mine"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros((4, 4, 3), np.float32), "must be uint8.*float32"),
        (np.zeros((3, 8, 8), np.uint8), r"\(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (Image.new("F", (4, 4)), "floating-point"),
        (np.zeros((1, 20_000), np.uint8), "20000 x 1.*times as long"),
        (None, "got NoneType"),
    ],
)
def test_what_is_no_photo_is_refused(source, cause):
    with pytest.raises(RCDError, match=cause):
        load_image(source, 224)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("<html>"), "not an image"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
        (lambda path: path.unlink(), "no such file"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, damage, cause):
    damage(write_image(tmp_path / "bad.jpg", size=(64, 64)))
    with pytest.raises(RCDError, match=rf"bad\.jpg: .*{cause}"):
        load_image(tmp_path / "bad.jpg", 8)


@pytest.mark.parametrize("side", [16_000, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    with pytest.raises(RCDError, match=r"huge\.png.*250 megapixels"):
        load_image(write_png_header(tmp_path / "huge.png", side))


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_loads_without_a_warning(tmp_path):
    Image.new("L", (16_320, 12_240), 90).save(tmp_path / "phone.jpg")
    image = load_image(tmp_path / "phone.jpg", 24)
    assert (image.size, image.getpixel((5, 5))) == ((32, 24), (90, 90, 90))


def test_the_transforms_give_bgr_and_carry_the_sample_along(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    meta = {"img_path": str(tmp_path / "a.png"), "sample_id": "a", "tier": "hard", "label_name": "x", "sample_idx": 4}
    packed = PackOpenSetInputs(meta_keys=("ori_shape", "img_shape"))(LoadPhoto(32)({**meta, "gt_label": -1}))
    assert packed["inputs"][:, 0, 0].tolist() == [40, 40, 200]
    assert packed["data_samples"].metainfo == {**meta, "ori_shape": (64, 96), "img_shape": (32, 48)}
    assert packed["data_samples"].gt_label.item() == -1
    given = LoadPhoto()({"img": np.asarray(PHOTO), "img_path": "ignored.png"})["img"]
    np.testing.assert_array_equal(given, np.asarray(PHOTO)[..., ::-1])


def test_file_digest_covers_the_whole_file(tmp_path):
    content = bytes(range(256)) * 5000
    (tmp_path / "a").write_bytes(content)
    assert file_digest(tmp_path / "a") == hashlib.sha256(content).hexdigest()


def encoded(image=TEXTURED, image_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "heic"])
@pytest.mark.parametrize("keep", [lambda source: source, detached], ids=["as given", "detached"])
def test_a_photo_gives_the_same_pixels_in_every_form(tmp_path, suffix, keep):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    TEXTURED.save(path, exif=exif.tobytes())
    expected = load_image(path, 40, decoding=2)
    assert expected.height > expected.width
    with open(path, "rb") as file, Image.open(path) as unread:
        size = unread.size
        for source in (path.read_bytes(), file, file, unread, unread):
            np.testing.assert_array_equal(load_image(keep(source), 40, decoding=2), expected)
        unread.load()
        assert unread.size == size
        assert np.abs(np.asarray(load_image(keep(unread), 40, decoding=2), int) - expected).mean() < 1.5


def test_decoded_pixels_are_reduced_as_a_jpeg_decoder_does_but_only_by_the_new_rule():
    content = encoded(TEXTURED.convert("L"))
    from_file, decoded = np.asarray(load_image(content, 48), int), np.asarray(Image.open(io.BytesIO(content)))
    assert np.abs(load_image(decoded, 48, decoding=2) - from_file).mean() < 0.3
    as_released = Image.fromarray(decoded).convert("RGB").resize((71, 48), Image.Resampling.BICUBIC)
    for source in (decoded, Image.open(io.BytesIO(content))):
        np.testing.assert_array_equal(load_image(detached(source), 48), as_released)


@pytest.mark.parametrize(
    ("name", "dtype", "scale", "levels"),
    [
        ("a.png", "u2", 4, (0, 1024)),
        ("a.tiff", "i4", 1, (0, 256)),
        ("a.tiff", "f4", 1 / 255, (0, 1)),
        ("a.tiff", "u2", 16, [0, 4096]),
    ],
)
def test_deep_grey_gives_its_eight_bit_copy(tmp_path, name, dtype, scale, levels):
    grey = NOISE[..., 0]
    Image.fromarray((grey.astype(float) * scale).astype(dtype)).save(tmp_path / name)
    np.testing.assert_array_equal(load_image(tmp_path / name, levels=levels), load_image(grey))


@pytest.mark.parametrize(("name", "options"), [("a.png", []), ("a.tif", []), ("a.tif", [259, 1])])
def test_deep_colour_keeps_its_lower_bits(tmp_path, name, options):
    cv2.imwrite(str(tmp_path / name), NOISE[..., ::-1].astype(np.uint16) * 4, options)
    np.testing.assert_array_equal(load_image(tmp_path / name, levels=(0, 1024)), NOISE)


def test_a_deep_tiff_in_which_zero_is_white_is_no_negative():
    grey = NOISE[..., 0]
    content = encoded(Image.fromarray((255 - grey).astype(np.uint16) * 257), "TIFF", tiffinfo={262: 0})
    np.testing.assert_array_equal(load_image(content, decoding=2), load_image(grey))
    np.testing.assert_array_equal(load_image(content), load_image(255 - grey))


def test_values_of_no_known_range_are_refused_rather_than_shown_black():
    with pytest.raises(RCDError, match="32-bit"):
        load_image(encoded(Image.fromarray(NOISE[..., 0].astype(np.int32)), "TIFF"), decoding=2)


def test_the_backdrop_shows_through():
    assert load_image(Image.new("RGBA", (2, 2), (255, 255, 255, 51)), backdrop=0).getpixel((0, 0)) == (51, 51, 51)


@pytest.mark.parametrize("rule", [{"levels": (5, 5)}, {"levels": 9}, {"backdrop": "red"}, {"decoding": 3}])
def test_a_bad_rule_is_named(rule):
    with pytest.raises(RCDError, match=next(iter(rule))):
        load_image(NOISE, **rule)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("trailer", [b"", bytes(99), np.random.default_rng(1).bytes(50_000)], ids=len)
def test_a_jpeg_needs_all_of_its_picture_but_no_end_marker(options, trailer):
    content = encoded(quality=95, **options)
    for side in (None, 24):
        np.testing.assert_array_equal(load_image(content[:-2] + trailer, side), load_image(content, side))
    for lost in (30, 200, 5000):
        with pytest.raises(RCDError, match="truncated"):
            load_image(content[:-lost], 24)


def test_a_png_with_a_malformed_exif_profile_is_read():
    text = PngImagePlugin.PngInfo()
    text.add_text("Raw profile type exif", "\nexif\n 6\nnot hexadecimal")
    np.testing.assert_array_equal(load_image(encoded(image_format="PNG", pnginfo=text)), TEXTURED)


@pytest.mark.parametrize("box", [Box(3, 2, 15, 10), Box(6, 4, 30, 20, (60, 40)), Box(0.1, 0.1, 0.5, 0.5, SHARES)])
def test_a_box_is_cut_from_the_upright_image(tmp_path, box):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(NOISE).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(load_image(Crop(tmp_path / "a.png", box)), NOISE[2:10, 3:15])


@pytest.mark.parametrize(
    ("box", "cause"),
    [(Box(40, 0, 50, 9), "box 40, 0, 50, 9 .*holds no pixel"), (Box(1, 1, 9, 9, (20, 30)), "drawn on")],
)
def test_a_box_that_does_not_fit_its_image_is_named(box, cause):
    with pytest.raises(RCDError, match=cause):
        load_image(Crop(NOISE, box))


def test_each_box_of_a_file_is_a_sample_of_its_own(tmp_path):
    TEXTURED.save(path := tmp_path / "a.png")
    first, second, whole = Sample(Crop(path, Box(0, 0, 9, 9))), Sample(Crop(path, Box(0, 0, 9, 8))), Sample(path)
    assert len({first.digest(), second.digest(), whole.digest()}) == 3
    assert first.snapshot().digest() == Sample.from_info(first.info()).digest() == first.digest()
    assert first.path == str(path)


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
    assert load_image(f"/dev/fd/{reader}").tobytes() == load_image(tmp_path / "a.png").tobytes()
    os.close(reader)


@pytest.mark.parametrize(("cap", "at_once"), [(100, 1), (24 * 16 * 2, 2)])
def test_threads_together_decode_no_more_pixels_than_the_cap(cap, at_once, tmp_path, monkeypatch):
    inside, counts, to_rgb = set(), [], decoding.to_rgb

    def slowly(*arguments, **options):
        inside.add(threading.get_ident())
        time.sleep(0.05)
        counts.append(len(inside))
        inside.remove(threading.get_ident())
        return to_rgb(*arguments, **options)

    monkeypatch.setattr(decoding, "PIXELS_AT_ONCE", cap)
    monkeypatch.setattr(decoding, "to_rgb", slowly)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(load_image, [write_image(tmp_path / "a.png")] * 6))
    assert max(counts) <= at_once


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "CMYK"])
def test_converting_in_strips_equals_converting_at_once(mode):
    pixels = np.random.default_rng(0).integers(256, size=(600, 9, 4), dtype=np.uint8)
    image = Image.fromarray(pixels).convert(mode)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    assert load_image(image).tobytes() == expected.tobytes()
