import hashlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from rcd_mm.datasets import LoadPhoto, PackOpenSetInputs, file_digest, load_image
from rcd_runtime.utils.errors import RCDError
from tests.runtime.data.layouts import write_image, write_png_header

COLOURS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [120, 120, 120]]], np.uint8)
PHOTO = Image.fromarray(COLOURS.repeat(32, axis=0).repeat(48, axis=1))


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
