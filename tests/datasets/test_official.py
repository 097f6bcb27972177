import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rcd_mm.datasets import OpenSetAircraft, OpenSetCars, OpenSetCUB, OpenSetDigits, OpenSetFolders, load_image
from rcd_runtime.data.published import AIRCRAFT, CARS, CUB
from rcd_runtime.data.reading import read_data
from rcd_runtime.data.selection import Selection
from rcd_runtime.data.splits import read_split
from rcd_runtime.utils.errors import RCDError
from tests.apis.commands import rcd
from tests.runtime.data.layouts import (
    CARS_LAYOUTS,
    by_id,
    column,
    write_aircraft,
    write_cars,
    write_cub,
    write_folders,
    write_lines,
)

ANNOTATIONS = Path(__file__).resolve().parents[3] / "shared" / "data" / "annotations"
needs_annotations = pytest.mark.skipif(not ANNOTATIONS.is_dir(), reason="needs the official annotation files")


@pytest.fixture(scope="module")
def aircraft(tmp_path_factory):
    return write_aircraft(tmp_path_factory.mktemp("aircraft"))


@pytest.fixture(scope="module")
def cub(tmp_path_factory):
    return write_cub(tmp_path_factory.mktemp("cub"), images_per_class=1)


@needs_annotations
@pytest.mark.parametrize(
    ("data", "split", "classes", "train", "held_out", "test"),
    [
        (AIRCRAFT, "aircraft", 50, 3332, (300, 650), {"known": 1668, "easy": 667, "medium": 565, "hard": 433}),
        (CUB, "cub", 100, 2997, (297, 597), {"known": 2884, "easy": 915, "medium": 1004, "hard": 991}),
        (CARS, "cars_ssb", 98, 4001, (360, 757), {"known": 3948, "easy": 3170, "medium": 613, "hard": 310}),
        (CARS, "cars_first98", 98, 4052, (367, 773), {"known": 4002, "all": 4039}),
    ],
)
def test_counts_of_the_published_splits(data, split, classes, train, held_out, test):
    catalogue = data.read_annotations(ANNOTATIONS)
    selection = Selection(catalogue, read_split(split))
    assert len({entry.id for entry in catalogue.entries}) == len(catalogue.entries)
    assert len(selection.classes) == classes
    for share, count in zip((0.1, 0.2), held_out, strict=True):
        assert tuple(map(len, selection.train_and_holdout(share, seed=0))) == (train - count, count)
    assert Counter(map(selection.tier, selection.test())) == test


@needs_annotations
def test_cars_files_of_one_name_differ_between_parts():
    labels = {entry.id: entry.label for entry in CARS.read_annotations(ANNOTATIONS).entries}
    assert (labels["train/00001.jpg"], labels["test/00001.jpg"]) == ("Audi TTS Coupe 2012", "Suzuki Aerio Sedan 2007")


def test_aircraft(aircraft):
    assert OpenSetAircraft(aircraft, holdout=0.5).labels().tolist().count(0) == 1
    test = OpenSetAircraft(aircraft, "test")
    assert test.describe()["tiers"] == {"known": 100, "easy": 40, "medium": 34, "hard": 26}
    assert {"F/A-18", "Gulfstream IV"} <= set(column(test, "label_name"))
    assert by_id(OpenSetAircraft(aircraft, holdout=0), "label_name")["train/0000000.jpg"] == "707-320"


def test_the_banner_goes_before_the_resize(aircraft):
    test = OpenSetAircraft(aircraft, "test", [{"type": "LoadPhoto", "short_side": 8}], remove_banner=True)
    expected = load_image(test[0]["img_path"]).crop((0, 0, 48, 32)).resize((12, 8), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(test[0]["img"][..., ::-1], expected)
    assert test.describe()["remove_banner"] is True


def test_cub_labels_follow_the_split(cub):
    train = OpenSetCUB(cub)
    assert len(train) == 100
    assert by_id(train, "gt_label")["train/151.Black_capped_Vireo/Black_capped_Vireo_0001.jpg"] == 0


def test_aircraft_against_all_of_cub(aircraft, cub):
    unknown = {"cub": {"type": "OpenSetCUB", "data_root": cub}}
    test = OpenSetAircraft(aircraft, "test", unknown=unknown, own_unknowns=False)
    assert test.describe()["tiers"] == {"known": 100, "cub": 200}
    assert test.labels().tolist().count(-1) == 200


@pytest.mark.parametrize("layout", CARS_LAYOUTS)
def test_every_cars_layout_gives_the_official_classes(tmp_path, layout):
    write_cars(tmp_path, images_per_class=1, layout=layout)
    official = list(read_split("cars_first98"))
    for part, expected in (("train", official[:98]), ("test", official[::-1])):
        dataset = OpenSetCars(tmp_path, part)
        files = [Path(path) for path in column(dataset, "img_path")]
        names = dict(zip((file.name for file in files if file.is_file()), column(dataset, "label_name"), strict=True))
        assert [names[file] for file in sorted(names)] == expected
        assert dataset.classes == official[:98]
        assert files_and_classes(OpenSetFolders(tmp_path, part, split="cars_first98")) == files_and_classes(dataset)


def test_cars_takes_the_layout_whose_images_exist(tmp_path):
    write_cars(tmp_path, 1, "devkit")
    write_cars(tmp_path, 1, "single file")
    (tmp_path / "cars_train").rename(tmp_path / "moved")
    assert column(OpenSetCars(tmp_path), "sample_id")[0] == "train/car_ims/000001.jpg"

    shutil.rmtree(tmp_path / "car_ims")
    with pytest.raises(RCDError, match=r"00001\.jpg is missing"):
        OpenSetCars(tmp_path)

    (tmp_path / "cars_train").mkdir()
    (tmp_path / "moved").rename(tmp_path / "cars_train" / "cars_train")
    assert column(OpenSetCars(tmp_path), "img_path")[0] == str(tmp_path / "cars_train" / "cars_train" / "00001.jpg")

    (tmp_path / "devkit" / "cars_meta.mat").write_text("Not found")
    with pytest.raises(RCDError, match="damaged"):
        OpenSetCars(tmp_path)

    (tmp_path / "devkit" / "cars_test_annos_withlabels.mat").unlink()
    with pytest.raises(RCDError, match=r"lacks cars_test_annos_withlabels\.mat"):
        OpenSetCars(tmp_path)


@pytest.mark.parametrize(
    ("dataset", "root", "remedy"),
    [
        (OpenSetAircraft, "data/fgvc-aircraft-2013b", "`rcd download aircraft`.*images_variant_test.txt"),
        (OpenSetCUB, "my disk", "`rcd download cub --out 'my disk'`.*classes.txt"),
        (OpenSetCars, "data/stanford_cars", "https://.*cars_annos.mat"),
    ],
)
def test_a_missing_data_set_says_how_to_get_it(tmp_path, monkeypatch, dataset, root, remedy):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RCDError, match=f"is not in {root}.*{remedy}"):
        dataset(root)


def files_and_classes(dataset):
    return sorted(zip(column(dataset, "img_path"), column(dataset, "label_name"), strict=True))


def test_commands_read_aircraft_and_cub_as_the_registered_data_sets_do(aircraft, cub):
    for dataset, root in ((OpenSetAircraft, aircraft), (OpenSetAircraft, aircraft / "data"), (OpenSetCUB, cub)):
        for part in ("train", "test"):
            as_data = OpenSetFolders(root, part, split=dataset.default_split)
            assert files_and_classes(as_data) == files_and_classes(dataset(root, part))


def test_check_finds_a_missing_image_of_aircraft(tmp_path):
    root = write_aircraft(tmp_path / "fgvc-aircraft-2013b", 1)
    said = rcd("check", tmp_path, "--split", "aircraft").said
    assert "in the layout of FGVC-Aircraft" in said
    assert "learns from 50 images" in said
    (root / "data" / "images" / "0000007.jpg").unlink()
    assert "0000007.jpg" in rcd("check", root, status=1).said


def test_a_users_own_labels_or_parts_come_before_the_official_ones(cub, tmp_path):
    root = shutil.copytree(cub, tmp_path / "CUB_200_2011")
    write_folders(tmp_path, {"cats": 2})
    assert "To read it as CUB-200-2011, give that folder" in read_data(tmp_path).notes[-1]

    birds = sorted(path.relative_to(root) for path in root.glob("images/*/*"))[:2]
    labels = write_lines(root / "labels.csv", ["path,label", f"{birds[0]},adult", f"{birds[1]},chick"])
    assert read_data(root).class_names() == ["adult", "chick"]
    labels.unlink()
    write_folders(root, {"train/gull": 1, "train/tern": 1, "test/gull": 1})
    assert read_data(root).class_names() == ["gull", "tern"]


def test_digits_are_written_once_by_racing_builders(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        train, test = pool.map(lambda part: OpenSetDigits(tmp_path, part, holdout=0), ["train", "test"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["test", "train"]
    assert train.classes == list("012345")
    tiers = test.describe()["tiers"]
    assert (len(train) + tiers["known"], len(test)) == (1083, 599)
    first_row = np.asarray(load_image(by_id(test, "img_path")["test/0/0000.png"]))[0, :, 0]
    assert first_row.tolist() == [0, 0, 80, 207, 143, 16, 0, 0]
