import pytest

from rcd_mm.datasets import OpenSetFolders
from rcd_runtime.utils.errors import RCDError
from tests.runtime.data.layouts import by_id, column, write_folders, write_lines


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_csv_as_excel_saves_it(tmp_path, separator):
    write_folders(tmp_path, {"my photos": 4})
    rows = [["Path", "Label", "Part"], [r"my photos\0.png", "007", "Train"], [r".\my photos\1.png", "NA", "train"]]
    rows += [[str(tmp_path / "my photos" / "2.png"), "=1+1", "train"], ["my photos/3.png", "Unknown", "TEST"], [""] * 3]
    (tmp_path / "labels.csv").write_bytes("\r\n".join(map(separator.join, rows)).encode("utf-8-sig"))

    train = OpenSetFolders(tmp_path / "labels.csv", pipeline=[{"type": "LoadPhoto"}])
    assert by_id(train, "label_name") == {
        "train/my photos/0.png": "007",
        "train/my photos/1.png": "NA",
        "train/my photos/2.png": "=1+1",
    }
    assert [train[index]["img_shape"] for index in range(3)] == [(16, 24)] * 3
    assert by_id(OpenSetFolders(tmp_path / "labels.csv", "test"), "gt_label") == {"test/my photos/3.png": -1}


def test_spaces_that_look_alike_make_no_new_class(tmp_path):
    write_folders(tmp_path, {"a": 4})
    rows = [f"a/{index}.png,{name}" for index, name in enumerate(["sea gull", "sea\xa0gull", "sea  gull ", "owl"])]
    assert OpenSetFolders(write_lines(tmp_path / "labels.csv", ["path,label", *rows])).classes == ["owl", "sea gull"]


def test_a_csv_holds_out_the_same_images_as_its_folders(tmp_path):
    write_folders(tmp_path, {"train/cat": 20, "train/dog": 20})
    rows = [f"train/{name}/{index}.png,{name},train" for index in range(20) for name in ("dog", "cat")]
    file = write_lines(tmp_path / "labels.csv", ["path,label,part", *rows, rows[0]])
    from_csv, from_folders = (column(OpenSetFolders(data, "holdout", seed=3), "sample_id") for data in (file, tmp_path))
    assert from_csv == from_folders
    assert len(from_csv) == 4


def test_groups_are_held_out_whole(tmp_path):
    write_folders(tmp_path, {"cat": 20, "dog": 20})
    rows = [
        f"{name}/{index}.png,{name},{'Site' if index < 10 else 'site'} {index % 5}"
        for index in range(20)
        for name in ("cat", "dog")
    ]
    file = write_lines(tmp_path / "labels.csv", ["path,label,group", *rows])
    held = column(OpenSetFolders(file, "holdout", holdout=0.2), "sample_id")
    assert len(held) == 8
    assert len({int(name[4:-4]) % 5 for name in held}) == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "lists no images"),
        (["a/0.png,,train"], "every label is empty"),
        (["a/0.png,cat,train", "a/1.png,cat,"], "line 3: the part is empty"),
        (["a/0.png,cat,trian"], "line 2.*'trian'.*Did you mean 'train'"),
        (["a/0.png,cat,train", "a/0.png,dog,train"], "line 3.*'dog', but 'cat' on line 2"),
        (['a/0.png,"cat\ndog",train'], "line 2: the label holds the invisible character"),
        (["b/0.png,cat,train"], "relative to the CSV"),
    ],
)
def test_mistakes_are_named(tmp_path, rows, message):
    write_folders(tmp_path, {"a": 2})
    with pytest.raises(RCDError, match=message):
        OpenSetFolders(write_lines(tmp_path / "labels.csv", ["path,label,part", *rows]))
