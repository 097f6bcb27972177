"""One photo in every form, deep and transparent images, damaged endings, and boxes."""

import io

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from rcd_runtime.data.samples import Sample
from rcd_runtime.images.decoding import SHARES, Box, Crop, detached, load_image
from rcd_runtime.utils.errors import RCDError

NOISE = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
PHOTO = Image.fromarray(NOISE).resize((301, 203), Image.Resampling.BICUBIC)


def encoded(image=PHOTO, image_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "heic"])
@pytest.mark.parametrize("keep", [lambda source: source, detached], ids=["as given", "detached"])
def test_a_photo_gives_the_same_pixels_in_every_form(tmp_path, suffix, keep):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    PHOTO.save(path, exif=exif.tobytes())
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
    content = encoded(PHOTO.convert("L"))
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
    np.testing.assert_array_equal(load_image(encoded(image_format="PNG", pnginfo=text)), PHOTO)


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
    PHOTO.save(path := tmp_path / "a.png")
    first, second, whole = Sample(Crop(path, Box(0, 0, 9, 9))), Sample(Crop(path, Box(0, 0, 9, 8))), Sample(path)
    assert len({first.digest(), second.digest(), whole.digest()}) == 3
    assert first.snapshot().digest() == Sample.from_info(first.info()).digest() == first.digest()
    assert first.path == str(path)
