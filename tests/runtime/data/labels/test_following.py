"""Label files whose photos have moved: ours, which hold keys, and others', which hold only paths."""

import hashlib
import os
from pathlib import Path

import pytest

from rcd_runtime.data import keys
from rcd_runtime.data.reading import read_data
from rcd_runtime.utils.errors import RCDError
from tests.runtime.data.exports import write_rows, write_text

LABELS = {"gull 0": "gull", "gull 1": "gull", "tern 2": "tern", "tern 3": "tern"}


def key_of(text):
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:15]}"


def labels_by_content(*arguments):
    return {Path(entry.path).read_text(): entry.label for entry in read_data(*arguments).entries}


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Of `groups.csv`, which labels `week1/`. Other photos have the same names in `week2/`. Listing decodes none."""
    monkeypatch.chdir(tmp_path)
    rows = []
    for number, (text, label) in enumerate(LABELS.items()):
        write_text(tmp_path / f"work/week2/{number}.jpg", f"owl {number}")
        rows.append([write_text(tmp_path / f"work/week1/{number}.jpg", text), label, key_of(text)])
    write_rows(tmp_path / "work/groups.csv", ["path", "label", "key"], rows)
    return rows


@pytest.mark.parametrize(
    "moves",
    [
        [("week1", "archive/2024/first")],
        [("week1", "old"), ("week2", "week1")],
        [("week1/0.jpg", "x"), ("week1/2.jpg", "week1/0.jpg"), ("x", "week1/2.jpg")],
        [("week1/1.jpg", "week2/a gull.JPG")],
    ],
    ids=["moved", "folders swapped", "files swapped", "renamed"],
)
def test_a_label_follows_its_photo(rows, moves):
    for old, new in moves:
        os.renames(f"work/{old}", f"work/{new}")
    assert labels_by_content("work/groups.csv") == LABELS
    assert "moved or renamed" in read_data("work/groups.csv").notes[0]


def test_photos_that_left_are_missed_until_their_folder_is_named(rows):
    os.renames("work/week1", "far/away")
    os.rename("work/week2", "work/week1")
    with pytest.raises(RCDError, match=r"gone or were edited.*--columns images=FOLDER"):
        read_data("work/groups.csv")
    assert labels_by_content("work/groups.csv", "images=far") == LABELS
    os.replace("far/away/3.jpg", "work/week1/3.jpg")
    assert labels_by_content("work/groups.csv") == {"tern 3": "tern"}
    (note,) = read_data("work/groups.csv").notes
    assert "whose photos are gone or were edited in work/groups.csv (3)" in note


def test_the_search_for_renamed_photos_has_a_limit_that_a_named_folder_lifts(rows, monkeypatch):
    monkeypatch.setattr(keys, "MOST_SEARCHED_BYTES", 0)
    os.renames("work/week1/0.jpg", "work/a/0.jpg")
    os.renames("work/week1/1.jpg", "work/a/renamed.jpg")
    assert labels_by_content("work/groups.csv").keys() == LABELS.keys() - {"gull 1"}
    assert labels_by_content("work/groups.csv", "images=work") == LABELS


def test_a_spreadsheet_may_save_the_file_and_add_rows_without_a_key(rows):
    rows = [[label, key.upper(), path] for path, label, key in rows] + [["owl", "", "week2\\0.jpg"], ["", "", ""]]
    write_rows(Path("work/groups.csv"), ["Label", "Key", "Path"], rows, delimiter=";")
    os.rename("work/week1", "work/old")
    assert labels_by_content("work/groups.csv") == LABELS | {"owl 0": "owl"}


def test_a_damaged_key_is_named_and_somebody_elses_column_is_ignored(rows):
    rows[1][2] = rows[1][2][:-1]
    with pytest.raises(RCDError, match=r"line 3: 'sha256:\w+' is no photo's key"):
        read_data(write_rows(Path("work/groups.csv"), ["path", "label", "key"], rows))
    numbered = [[path, label, 10**14 + number] for number, (path, label, _) in enumerate(rows)]
    assert labels_by_content(write_rows(Path("work/groups.csv"), ["path", "label", "key"], numbered)) == LABELS


@pytest.mark.parametrize(
    ("written", "lies_at", "is_taken"),
    [
        ("{top}/week1/{n}.jpg", "week2/{n}.jpg", False),
        ("{top}/week1/{n}.jpg", "{n}.jpg", False),
        ("{top}/{n}.jpg", "week2/{n}.jpg", False),
        ("{top}/week1/DCIM/{n}.jpg", "week2/DCIM/{n}.jpg", False),
        ("{top}/week1/DCIM/{n}.jpg", "DCIM/{n}.jpg", False),
        ("D:\\week1\\IMG_000{n}.jpg", "images/IMG_000{n}.jpg", False),
        ("/elsewhere/week1/00000000000000{n}.jpg", "00000000000000{n}.jpg", False),
        ("s3://bucket/week1/{n}.jpg", "week2/{n}.jpg", False),
        ("{top}/week1/{n}.jpg", "archive/week1/{n}.jpg", True),
        ("/elsewhere/ann/week1/{n}.jpg", "week1/{n}.jpg", True),
        ("/elsewhere/ann/work/{n}.jpg", "{n}.jpg", True),
        ("/elsewhere/week1/IMG_20240501_10203{n}.jpg", "week2/IMG_20240501_10203{n}.jpg", True),
        ("s3://bucket/week1/{n}.jpg", "images/{n}.jpg", True),
    ],
)
def test_a_path_without_a_key_is_cut_only_where_it_cannot_be_another_photo(tmp_path, written, lies_at, is_taken):
    top = tmp_path / "work"
    for number, text in enumerate(LABELS):
        write_text(top / lies_at.format(n=number), text)
    rows = [(written.format(top=top, n=number), label) for number, label in enumerate(LABELS.values())]
    file = write_rows(top / "labels.csv", ["path", "label"], rows)
    if is_taken:
        assert labels_by_content(file) == LABELS
    else:
        with pytest.raises(RCDError, match=r"may be another photo.*--columns images=FOLDER"):
            read_data(file)
    assert labels_by_content(file, {"images": str((top / lies_at).parent)}) == LABELS
