"""Each tool's export of one photo set against class folders of the same photos."""

import json

import numpy as np
import pytest

import rcd_mm
from rcd_runtime.data.check import check_data
from rcd_runtime.data.reading import read_data
from rcd_runtime.images.decoding import load_image
from rcd_runtime.utils.errors import RCDError
from tests.apis.commands import QUICK, TINY, rcd
from tests.runtime.data.exports import WRITERS, Photo, causes, write_text
from tests.runtime.data.layouts import write_folders
from tests.tiny import KNOWN, photo


@pytest.fixture(scope="module")
def photo_set(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photo_set"), np.random.default_rng(0)
    wanted = [(name, part) for name in KNOWN for part in ["train"] * 8 + ["val"] * 7 + ["test"] * 2]
    photos = []
    for number, (name, part) in zip(rng.permutation(len(wanted)), wanted, strict=True):
        photo(KNOWN[name], rng).save(path := folder / f"{number:03d}.png")
        photos.append(Photo(path, name.replace("red", "dark red"), part))
    return sorted(photos)


@pytest.fixture(scope="module")
def exported(photo_set, tmp_path_factory):
    return {name: write(photo_set, tmp_path_factory.mktemp("export")) for name, write in WRITERS.items()}


def contents(catalogue):
    return [(entry.part, entry.label, load_image(catalogue.image(entry)).tobytes()) for entry in catalogue.entries]


@pytest.mark.parametrize("name", WRITERS)
def test_an_export_gives_the_images_classes_parts_and_order_of_class_folders(exported, name):
    data = exported[name]
    for given in {data, data if data.is_dir() else data.parent}:
        assert contents(read_data(given)) == contents(read_data(exported["class_folders"]))
    report = check_data(data)
    assert report.errors == report.left_out == []
    assert len(report.warnings) == (name == "cvat_folders")


@pytest.mark.parametrize("name", WRITERS)
def test_an_export_saved_on_windows_reads_the_same(photo_set, exported, name, tmp_path):
    data = WRITERS[name](photo_set, tmp_path)
    for file in (path for path in tmp_path.rglob("*.*") if path.suffix != ".png"):
        text = file.read_text("utf-8")
        if file.suffix == ".csv":
            text = f"My photos;;\n\n{text.replace(',', ';')};;\n"
        if file.suffix == ".txt" or name == "hugging_face_csv":
            text = text.replace("/", "\\")
        file.write_bytes(f"{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert contents(read_data(data)) == contents(read_data(exported["class_folders"]))


@pytest.mark.parametrize("blank", [b"", b"\xef\xbb\xbf\r\n"], ids=["no bytes", "a blank line"])
@pytest.mark.parametrize("name", WRITERS)
def test_an_empty_label_file_is_named_unless_it_changes_nothing(photo_set, exported, name, blank, tmp_path):
    data = WRITERS[name](photo_set, tmp_path)
    for file in [path for path in tmp_path.rglob("*.*") if path.suffix != ".png"]:
        content = file.read_bytes()
        file.write_bytes(blank)
        try:
            catalogue = read_data(data)
            said, is_same = str(catalogue.notes), contents(catalogue) == contents(read_data(exported[name]))
        except RCDError as error:
            said, is_same = str(error), False
        assert is_same or f"{file} is empty" in said
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("options", "names"),
    [(TINY, ["label_studio_json", "mmpretrain_lists", "coco"]), (QUICK, ["kaggle_ids"])],
    ids=["default method", "trained method"],
)
def test_an_export_trains_the_model_of_class_folders(photo_set, exported, options, names, tmp_path):
    answers = []
    for name in ["class_folders", *names]:
        rcd("fit", exported[name], "--out", tmp_path / name, *options)
        model = rcd_mm.load(tmp_path / name)
        scores = [answer.score for answer in model.predict(each.path for each in photo_set)]
        answers.append([model.threshold.value, *scores])
    np.testing.assert_allclose(answers[1:], [answers[0]] * len(names), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("class_folders", ["as class folders, with train from 'train/', val from 'val/', test from 'test/'"]),
        ("kaggle_names", ["images from 'image_id', labels from 'label', parts from 'split'", "Ignored 'age'"]),
        ("roboflow_classes_csv", ["Roboflow's _classes.csv", "_classes.csv (val)"]),
        ("mmpretrain_lists", ["MMPretrain", "0 is 'green'", "Its parts are train, val, test"]),
        ("box_csv", ["'xmin', 'ymin', 'xmax', 'ymax' as left, top, right and bottom, in pixels"]),
    ],
)
def test_check_says_what_it_understood(exported, name, words):
    said = rcd("check", exported[name]).said
    assert [each for each in [*words, "No problems found"] if each not in said] == []


@pytest.mark.parametrize("form", ["{}", "{}.0", "{}.00", "{}.000000000000000000e+00", "{}E+00"])
def test_a_column_of_zeros_and_ones_is_a_class_however_its_numbers_are_written(tmp_path, form):
    write_folders(tmp_path, {"a": 2})
    text = f"filename,cat,dog\na/0.png,{form.format(1)},0\na/1.png,{form.format(0)},1\n"
    assert [entry.label for entry in read_data(write_text(tmp_path / "_classes.csv", text)).entries] == ["cat", "dog"]


def test_a_coco_category_without_a_name_is_no_class(tmp_path):
    write_folders(tmp_path, {"a": 2})
    content = {
        "images": [{"id": number, "file_name": f"a/{number}.png"} for number in range(2)],
        "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": None}],
        "annotations": [{"image_id": number, "category_id": number} for number in range(2)],
    }
    catalogue = read_data(write_text(tmp_path / "coco.json", json.dumps(content)))
    assert catalogue.class_names() == ["cat"]
    assert causes(catalogue) == {"without a label": 1}


@pytest.mark.parametrize(
    ("content", "field"),
    [
        ({"images": [], "annotations": [], "categories": [{"id": 0}]}, "name"),
        ({"data_list": [{"gt_label": 0}]}, "img_path"),
        ([{"image": "a.png", "annotation_id": 1, "annotator": 1, "box": [{"rectanglelabels": ["cat"]}]}], "x"),
    ],
)
def test_a_missing_field_is_named_in_words(tmp_path, content, field):
    with pytest.raises(RCDError, match=f"export.json.*: the field '{field}' is missing"):
        read_data(write_text(tmp_path / "export.json", json.dumps(content)))
