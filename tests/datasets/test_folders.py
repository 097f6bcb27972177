import json
import os
import unicodedata

import pytest

from rcd_mm.datasets import OpenSetFolders
from rcd_runtime.scan import find_images
from rcd_runtime.utils.errors import RCDError
from tests.runtime.data.layouts import by_id, column, write_folders, write_image, write_lines


@pytest.fixture
def zoo(tmp_path):
    counts = {"train/cat": 10, "train/dog": 10, "train/fox": 1, "train/Unknown": 2}
    counts |= {f"test/{name}": 1 for name in ("cat", "dog", "fox", "owl", "unknown")}
    write_lines(tmp_path / "split.json", [json.dumps({"known": ["dog", "cat"], "unknown": {"hard": ["fox"]}})])
    return write_folders(tmp_path / "zoo", counts)


def test_a_split_fixes_labels_and_tiers(zoo):
    test = OpenSetFolders(zoo, "test", split=zoo.parent / "split.json")
    assert test.metainfo["classes"] == test.classes == ["dog", "cat"]
    assert column(test, "sample_id") == [f"test/{name}/0.png" for name in ("cat", "dog", "fox", "owl", "unknown")]
    assert test.labels().tolist() == [1, 0, -1, -1, -1]
    assert column(test, "tier") == ["known", "known", "hard", "all", "all"]
    assert column(test, "label_name") == ["cat", "dog", "fox", "owl", "unknown"]
    assert test.describe() == {
        "type": "OpenSetFolders",
        "part": "test",
        "split": "split.json",
        "known_classes": 2,
        "tiers": {"all": 2, "hard": 1, "known": 2},
        "holdout": 0.1,
    }


def test_train_and_holdout_share_out_the_known_images(zoo):
    train, holdout = (OpenSetFolders(zoo, part, holdout=0.25) for part in ("train", "holdout"))
    assert train.classes == ["cat", "dog", "fox"]
    assert train.labels().tolist() == [0] * 8 + [1] * 8 + [2]
    assert holdout.labels().tolist() == [0, 0, 1, 1]
    assert not set(column(train, "sample_id")) & set(column(holdout, "sample_id"))


def test_val_is_the_holdout_only_if_it_covers_every_class(zoo):
    write_folders(zoo, {"val/cat": 1, "val/dog": 1, "val/owl": 1})
    assert all(name.startswith("train/") for name in column(OpenSetFolders(zoo, "holdout"), "sample_id"))
    write_folders(zoo, {"val/fox": 1})
    for part in ("holdout", "all"):
        assert column(OpenSetFolders(zoo, part), "sample_id") == ["val/cat/0.png", "val/dog/0.png", "val/fox/0.png"]
    assert len(OpenSetFolders(zoo, "train")) == 21


def test_holdout_zero_trains_on_everything(zoo):
    assert [len(OpenSetFolders(zoo, part, holdout=0)) for part in ("train", "holdout")] == [21, 0]


def test_exclusion_comes_before_the_holdout(zoo):
    holdout = OpenSetFolders(zoo, "holdout", exclude=["train/cat/0.png"])
    assert column(holdout, "label_name") == ["dog"]
    with pytest.raises(RCDError, match="no usable training image of 'fox'"):
        OpenSetFolders(zoo, exclude=["train/fox/0.png"])


def test_a_models_classes_are_matched_by_name(zoo):
    test = OpenSetFolders(zoo, "test", classes=["Dog", "emu", "cat"], split=zoo.parent / "split.json")
    assert test.labels().tolist() == [2, 0, -1, -1, -1]
    assert column(test, "label_name")[:2] == ["cat", "Dog"]
    assert column(test, "tier")[2] == "hard"
    with pytest.raises(RCDError, match=r"'fox' as unknown.*model knows"):
        OpenSetFolders(zoo, "test", classes=["cat", "fox"], split=zoo.parent / "split.json")


def test_data_without_parts_serves_for_testing_and_calibrating(zoo):
    assert len(OpenSetFolders(zoo / "test", "test", classes=["dog", "emu"])) == 5
    assert by_id(OpenSetFolders(zoo / "test", "all", classes=["emu", "dog"]), "gt_label") == {"dog/0.png": 1}


def test_more_unknowns_get_their_own_tiers(zoo, tmp_path):
    write_folders(tmp_path, {"street": 1, "other/test/cat": 1})
    unknown = {"street": tmp_path / "street", "other": {"type": "OpenSetFolders", "data_root": tmp_path / "other"}}
    test = OpenSetFolders(zoo, "test", classes=["cat", "dog"], unknown=unknown, own_unknowns=False)
    assert by_id(test, "tier") == {
        "test/cat/0.png": "known",
        "test/dog/0.png": "known",
        "street:test/0.png": "street",
        "other:test/cat/0.png": "other",
    }
    assert test.labels().tolist() == [0, 1, -1, -1]


def test_background_images_train_with_label_minus_one(zoo):
    assert OpenSetFolders(zoo, background=True).labels().tolist().count(-1) == 2
    assert OpenSetFolders(zoo, background=zoo / "test").labels().tolist().count(-1) == 5
    with pytest.raises(RCDError, match="folder named unknown"):
        OpenSetFolders(zoo, background=True, exclude=["train/Unknown/0.png", "train/Unknown/1.png"])


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_other_names_for_the_parts(tmp_path, val):
    write_folders(tmp_path, {f"{part}/{name}": 1 for part in ("Train", val, "TEST") for name in "ab"})
    for part, prefix in (("train", "train"), ("holdout", "val"), ("test", "test")):
        assert column(OpenSetFolders(tmp_path, part), "sample_id") == [f"{prefix}/a/0.png", f"{prefix}/b/0.png"]


def test_a_class_may_be_called_train(tmp_path):
    assert OpenSetFolders(write_folders(tmp_path, {"car": 1, "train": 1})).classes == ["car", "train"]


def test_folders_as_people_have_them(tmp_path):
    root, decomposed = tmp_path / "photos", unicodedata.normalize("NFD", "Möwe")
    for path in ("猫 1/a b.JPG", "猫 1/2019/май.webp", f"{decomposed}/a.png", "../elsewhere/b.png"):
        write_image(root / path)
    write_image(root / decomposed / "x.heic").rename(root / decomposed / "no extension")
    for litter in ("__MACOSX/猫 1/a.jpg", ".ipynb_checkpoints/a.jpg", "猫 1/.ipynb_checkpoints/a.jpg", "猫 1/._a.jpg"):
        write_image(root / litter)
    for other in (".DS_Store", "猫 1/.DS_Store", "猫 1/notes.txt"):
        write_lines(root / other, ["text"])
    (root / "empty").mkdir()
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "猫 1" / "loop").symlink_to(root)
    (root / "猫 1" / "above").symlink_to(tmp_path)
    (root / "猫 1" / "itself").symlink_to("itself")

    labels = by_id(OpenSetFolders(root), "label_name")
    assert labels == {
        "Möwe/a.png": "Möwe",
        "Möwe/no extension": "Möwe",
        "linked/b.png": "linked",
        "猫 1/2019/май.webp": "猫 1",
        "猫 1/a b.JPG": "猫 1",
    }
    assert [unicodedata.normalize("NFC", os.path.relpath(path, root)) for path in find_images([root])] == list(labels)


def test_find_images_takes_files_as_given(tmp_path):
    notes = write_lines(tmp_path / "notes.txt", ["text"])
    assert find_images([notes, tmp_path]) == [str(notes)]
    with pytest.raises(RCDError, match=r"gone\.jpg"):
        find_images([tmp_path / "gone.jpg"])


def test_spelling_may_differ_between_parts_but_folders_are_never_merged(tmp_path):
    write_folders(tmp_path, dict.fromkeys(["train/sea gull", "train/C", "train/c", "test/Sea_Gull", "test/c"], 1))
    write_folders(tmp_path, {"test/C++": 1})
    test = OpenSetFolders(tmp_path, "test")
    assert test.classes == ["C", "c", "sea gull"]
    assert by_id(test, "gt_label") == {"test/C++/0.png": -1, "test/Sea_Gull/0.png": 2, "test/c/0.png": 1}


@pytest.mark.parametrize(
    ("folders", "options", "message"),
    [
        ([], {}, "no folder or file.*one folder of images a class"),
        (["."], {"part": "test", "classes": ["cat"]}, "outside class folders"),
        (["train", "test"], {}, "outside class folders"),
        (["pets/cat", "pets/dog"], {}, "pets is one class or holds the classes"),
        (["train/a", "train/b"], {"part": "test"}, "no test images"),
        (["train/a", "train/b"], {"part": "all"}, "no val/"),
        (["train/a", "val/a", "valid/a"], {}, "several folders for the val part"),
        (["train/steam", "car", "bus"], {}, "whether 'train'.*is a part or a class"),
        (["train/ab", "test/AB", "test/a_b"], {}, "Cannot tell how 'AB', 'a_b' and 'ab' pair up"),
        (["a", "b"], {"holdout": 10}, "holdout must be.*got 10"),
        (["a", "b"], {"part": "val"}, "part must be.*got 'val'"),
        (["a", "b"], {"part": "test", "unknown": {"known": "."}}, "cannot be called 'known'"),
        (["a", "b"], {"part": "test", "unknown": {"far": "no such folder"}}, "no folder no such folder"),
    ],
)
def test_mistakes_are_named(tmp_path, folders, options, message):
    with pytest.raises(RCDError, match=message):
        OpenSetFolders(write_folders(tmp_path / "data", dict.fromkeys(folders, 1)), **options)
