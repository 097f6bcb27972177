import shutil

import pytest

from rcd_mm.datasets import OpenSetFolders
from rcd_runtime.data.check import check_data
from rcd_runtime.images.files import file_digest
from tests.apis.commands import rcd
from tests.runtime.data.layouts import write_folders, write_image, write_lines


@pytest.fixture
def data(tmp_path):
    return write_folders(tmp_path / "data", {"train/cat": 3, "train/dog": 3, "test/cat": 1, "test/dog": 2})


def test_clean_data_gets_counts_and_nothing_else(data):
    write_lines(data / "README.txt", ["text"])
    write_lines(data / "train" / "cat" / ".DS_Store", ["text"])
    report = check_data(data)
    assert report.counts == {"cat": {"train": 3, "test": 1}, "dog": {"train": 3, "test": 2}}
    assert report.warnings == report.errors == report.left_out == []


@pytest.mark.parametrize(
    ("copy", "left_out", "warning"),
    [
        ("train/dog/x.png", ["train/cat/0.png", "train/dog/x.png"], "two classes are left out (2)"),
        ("train/cat/x.png", ["train/cat/x.png"], "used once"),
        ("val/cat/x.png", ["val/cat/x.png"], "used once"),
        ("test/cat/x.png", [], "also in train"),
    ],
)
def test_copies(data, copy, left_out, warning):
    (data / copy).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(data / "train/cat/0.png", data / copy)
    report = check_data(data, decode_test=False)
    assert report.left_out == left_out
    assert warning in report.warnings[0]
    assert f"train/cat/0.png = {copy}" in report.warnings[0]


def test_only_images_that_will_be_used_are_decoded(data):
    for name in ("train/cat/bad.jpg", "train/fox/bad.jpg", "test/fox/bad.jpg"):
        (data / name).write_bytes(write_image(data / name).read_bytes()[:-99])
    split = write_lines(data / "split.json", ['{"known": ["cat", "dog"], "unknown": ["fox"]}'])
    assert check_data(data, split).left_out == ["test/fox/bad.jpg", "train/cat/bad.jpg"]
    report = check_data(data, split, decode_test=False)
    assert report.left_out == ["train/cat/bad.jpg"]
    assert len(OpenSetFolders(data, split=split, exclude=report.left_out)) == 6
    vouched_for = {file_digest(data / "train/cat/bad.jpg")}
    assert check_data(data, split, decode_test=False, known_readable=vouched_for).left_out == []


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda data: write_lines(data / "train/cat/a.pdf", ["text"]), "supported format (1): 'train/cat/a.pdf'"),
        (lambda data: write_lines(data / "train/cat/a.mov", ["video"]), "which are not read (1): 'train/cat/a.mov'"),
        (lambda data: write_image(data / "train/stray.png"), "outside the class folders (1): 'train/stray.png'"),
        (lambda data: (data / "train/emu").mkdir(), "hold no images (1): 'train/emu'"),
        (lambda data: write_folders(data, {"train/emu": 1}), "single training image will often be rejected (1): 'emu'"),
        (lambda data: write_folders(data, {"train/emu": 30}), "'emu' has 30 training images and 'dog' has 3"),
        (lambda data: write_folders(data, {"train/c_a_t": 2}), "'c_a_t', 'cat' differ only"),
        (lambda data: write_folders(data, {"val/cat": 1}), "val lacks 1 of the 2 known classes ('dog')"),
        (lambda data: write_folders(data, {"test/emu": 1}), "count as unknown (1): 'emu'"),
        (lambda data: (data / "test/cat").rename(data / "test/Cat"), "'Cat' of test is read as 'cat'"),
    ],
)
def test_warnings(data, change, warning):
    change(data)
    report = check_data(data)
    assert len(report.warnings) == 1
    assert warning in report.warnings[0]
    assert report.errors == report.left_out == []


def test_a_csv_with_a_missing_file_and_a_divided_group(data):
    rows = ["train/cat/0.png,cat,train,x", "train/dog/0.png,dog,train,", "test/cat/0.png,cat,test,x"]
    file = write_lines(data / "labels.csv", ["path,label,part,group", *rows, "train/gone.png,dog,train,"])
    report = check_data(file)
    assert report.left_out == ["train/gone.png"]
    assert "span parts will flatter the results (1): 'x'" in report.warnings[-1]


def test_what_would_stop_a_fit_is_an_error(data):
    split = write_lines(data / "split.json", ['{"known": ["cat", "dogs"]}'])
    assert "Did you mean 'dog'?" in check_data(data, split).errors[0]
    write_lines(data / "train/emu/0.png", [])
    assert "no usable training image of 'emu'" in check_data(data).errors[0]


def test_the_command_shows_names_as_they_are_and_every_unreadable_file(data):
    write_folders(data, {"train/[bold]:cat:": 2})
    assert "[bold]:cat:" in rcd("check", data).out

    for index in range(7):
        write_lines(data / f"test/cat/bad{index}.jpg", [])
    output = rcd("check", data, status=1).out
    assert [output.count(f"bad{index}.jpg: the file is empty") for index in range(7)] == [1] * 7

    assert "Error: There is no split file" in rcd("check", data, "--split", data / "absent.json", status=1).out


def test_the_command_says_which_classes_are_unknown_and_when_no_threshold_can_be_set(data):
    said = rcd("check", write_folders(data, {"test/emu": 1})).said
    assert "emu │ unknown" in said
    assert "With --method rcd it can hold out none for a threshold" in said
