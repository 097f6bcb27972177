"""Which folders are classes, and what becomes of every other file."""

import numpy as np
import pytest
from PIL import Image

from rcd_runtime.data.check import check_data
from rcd_runtime.data.photo_rule import choose_rule
from rcd_runtime.data.reading import read_data
from rcd_runtime.data.selection import unknown_samples
from rcd_runtime.images.decoding import load_image
from rcd_runtime.scan import find_images
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import collecting_warnings
from tests.apis.commands import TINY, predicted, rcd, refusal
from tests.runtime.data.layouts import write_folders, write_lines
from tests.runtime.data.test_reading import PETS, counts, images, read, with_labels

MP4 = b"\0\0\0\x18ftypisom\0\0\x02\0isomiso2"


@pytest.mark.parametrize("part", ["", "train/"])
@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["samples/{c}/s{n}.jpg"], "hold the other classes again"),
        (["old/2023/{c}/s{n}.jpg"], "hold the other classes again"),
        (["JPEGImages/s{n}.jpg", "SegmentationClass/s{n}.png"], "kind of file or a tool"),
        (["images/s{n}.jpg", "labels/s{n}.png"], "kind of file or a tool"),
        (["masks/{n}_mask.png"], "kind of file or a tool"),
        (["Thumbnails/s{n}.jpg", "wandb/run/media/{n}.png"], "kind of file or a tool"),
        (["{c}/thumbs/{n}.jpg"], "small copies"),
    ],
)
def test_a_folder_that_is_no_class_is_counted_under_its_cause(tmp_path, part, patterns, cause):
    catalogue = read(tmp_path, images(*(part + each for each in ("{c}/{n}.jpg", *patterns))))
    [note] = catalogue.notes
    assert counts(catalogue) == PETS
    assert cause in note
    assert f"({6 * len(patterns)})" in note


def test_masks_beside_the_images_of_each_class_are_left_out(tmp_path):
    catalogue = read(tmp_path, images("{c}/images/{n}.png", "{c}/masks/{n}.png"))
    assert counts(catalogue) == PETS
    assert all("/images/" in entry.id for entry in catalogue.entries)


@pytest.mark.parametrize(
    "folders",
    [("images", "masks"), ("JPEGImages", "SegmentationClass"), ("photos", "labels"), ("train/images", "val/images")],
)
def test_data_with_no_class_folder_is_refused(tmp_path, folders):
    with pytest.raises(RCDError, match=r"no labelled images.*so are no class \(12\)"):
        read(tmp_path, images(*(folder + "/{n}.png" for folder in folders)))


def test_classes_under_a_folder_of_images_are_pointed_to(tmp_path):
    with pytest.raises(RCDError, match=r"'images/cat/0.jpg'.*give that as DATA"):
        read(tmp_path, images("images/{c}/{n}.jpg"))


@pytest.mark.parametrize(
    "folders",
    [
        ("masks", "no masks"),
        ("masks", "hats", "gloves"),
        ("photos", "paintings"),
        ("raw", "cooked"),
        ("cat/monday", "cat/friday", "dog/monday", "dog/friday"),
        ("cat", "dog", "unknown/cat", "unknown/dog"),
        ("gear/masks", "gear/hats", "food/soup"),
    ],
)
def test_a_class_with_such_a_name_stays(tmp_path, folders):
    catalogue = read(tmp_path, images(*(folder + "/{n}.png" for folder in folders)))
    assert len(catalogue.entries) == 6 * len(folders)
    assert {entry.label for entry in catalogue.entries} == {folder.partition("/")[0] for folder in folders}


def test_every_file_is_used_or_counted(tmp_path):
    others = ["cat/a.MOV", "b.mp4", "dog/c.nef", "dog/d.pdf", "LICENSE", ".DS_Store", "stray.jpg", "unsorted/e.jpg"]
    catalogue = read(tmp_path, images("{c}/{n}.jpg") | dict.fromkeys(others, ""))
    [tally] = catalogue.tallies
    assert (tally.found, tally.used, tally.unexplained) == (14, 6, 0)
    assert sorted(name for names in tally.left_out.values() for name in names) == sorted(map(repr, others))
    assert "Left out videos, which are not read (2): 'cat/a.MOV', 'b.mp4'." in catalogue.notes


def test_a_video_beside_a_label_file_is_counted(tmp_path):
    catalogue = read(tmp_path, with_labels("label", *["cat", "dog"] * 3) | {"clip.mkv": "", ".DS_Store": ""})
    assert catalogue.notes == ["Left out videos, which are not read (1): 'clip.mkv'."]
    assert (catalogue.tallies[-1].found, catalogue.tallies[-1].used, catalogue.tallies[-1].unexplained) == (9, 7, 0)


def test_numbered_folders_keep_their_names_whatever_a_list_numbers_them(tmp_path):
    names = sorted(map(str, range(12)))
    rows = {f"{name}/{image}.png": index for index, name in enumerate(names) for image in range(int(name) + 3)}
    listed = {"train.txt": "\n".join(f"{path} {index}" for path, index in rows.items())}
    catalogue = read(tmp_path, dict.fromkeys(rows, "") | listed, name="train.txt")
    assert counts(catalogue) == {f"train/{number}": number + 3 for number in range(12)}


def test_a_video_is_called_one_wherever_it_turns_up(tmp_path):
    write_folders(tmp_path, {".": 1})
    (video := tmp_path / "clip.mp4").write_bytes(MP4)
    for scan in (lambda: find_images([tmp_path]), lambda: unknown_samples(tmp_path)):
        with collecting_warnings() as warnings:
            assert len(scan()) == 1
        assert warnings == [f"Left out videos, which are not read (1), in {tmp_path}: 'clip.mp4'."]
    for use, source in ((load_image, video), (load_image, MP4), (read_data, video)):
        with pytest.raises(RCDError, match="videos are not read"):
            use(source)


def four_bands(rng, colour=(120, 120, 120), highest=230):
    bands = np.dstack([np.add(colour, rng.integers(-40, 40, (32, 32, 3))), rng.integers(30, highest + 1, (32, 32))])
    return Image.fromarray(bands.astype(np.uint8))


def test_a_fourth_band_is_ignored_from_fit_to_predict(tmp_path):
    rng, data, model = np.random.default_rng(0), tmp_path / "data", tmp_path / "model"
    for name, colour in (("red", (200, 50, 50)), ("blue", (50, 50, 200))):
        (data / name).mkdir(parents=True)
        for number in range(6):
            four_bands(rng, colour).save(data / name / f"{number}.tif")
    file, twin = data / "red" / "0.tif", tmp_path / "twin.png"
    Image.fromarray(np.asarray(Image.open(file))[..., :3]).save(twin)
    assert np.array_equal(load_image(file, **check_data(data).photo_rule), Image.open(twin))

    video = write_lines(data / "red" / "clip.avi", ["video"])
    said = rcd("fit", data, "--out", model, *TINY).said
    assert all(words in said for words in ("fourth band", "videos, which are not read (1)", "Used 12 of the 13 files"))
    with_band, without, named = predicted(model, file, twin, video, status=1)
    assert with_band["score"] == pytest.approx(without["score"], abs=1e-6)
    assert "videos are not read" in named["error"]
    assert "videos, which are not read (1)" in rcd("predict", model, data).err
    assert "videos, which are not read (1)" in rcd("discover", model, data, "--out", tmp_path / "found.csv").err
    assert "videos are not read" in refusal("evaluate", model, video)


def test_a_band_that_saturates_is_one_but_real_transparency_is_not():
    rng = np.random.default_rng(0)
    assert choose_rule([four_bands(rng, highest=255)]).arguments == {"backdrop": None}
    thin_stroke, grey_ink = np.array(four_bands(rng)), np.zeros((32, 32, 4), np.uint8)
    thin_stroke[..., 3] = 0
    thin_stroke[16, :, 3], grey_ink[8:24, 8:24, 3] = 255, 200
    for image in (thin_stroke, grey_ink):
        assert choose_rule([image]).arguments == {}


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_fourth_band_that_is_marked_as_premultiplied_leaves_the_colours_alone(tmp_path, compression):
    bands, file = four_bands(np.random.default_rng(0)), tmp_path / "a.tif"
    bands.save(file, compression=compression)
    extra_sample = b"\x52\x01\x03\0\x01\0\0\0"  # Tag 338, as one short.
    assert file.read_bytes().count(extra_sample + b"\x02") == 1
    file.write_bytes(file.read_bytes().replace(extra_sample + b"\x02", extra_sample + b"\x01"))
    assert np.array_equal(load_image(file, **choose_rule([file]).arguments), np.asarray(bands)[..., :3])


def test_a_folder_of_such_a_name_that_every_part_has_among_its_classes_is_one(tmp_path):
    patterns = [f"{part}/{folder}" for part in ("train", "test") for folder in ("{c}/{n}.jpg", "images/s{n}.jpg")]
    assert read(tmp_path, images(*patterns)).class_names() == ["cat", "dog", "images"]


def test_check_prints_no_escape_character_of_a_name(tmp_path):
    write_folders(tmp_path, {"cat\x1b[2J": 2, "dog": 2})
    (tmp_path / "dog" / "\x1b[2J.png").write_bytes(b"damaged")
    out = rcd("check", tmp_path, status=1).out
    assert "\x1b" not in out
    assert "\\x1b[2J.png" in out
