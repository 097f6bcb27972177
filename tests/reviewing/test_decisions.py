"""The file of decisions, as other programs leave it and as `fit` reads it."""

import shutil

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rcd_mm.reviewing.decisions import DecisionsFile, clean_label
from rcd_runtime.data.keys import file_key
from rcd_runtime.data.reading import read_data
from rcd_runtime.utils.errors import RCDError
from tests.apis.commands import csv_rows
from tests.reviewing.scene import ODD_FILE

AWKWARD = st.text("a1É=+-@'\",;[]{} \t#%:|赤\x1b\\\n", min_size=1, max_size=6)


def write(path, changes):
    with DecisionsFile(path).changing() as (_, to_write):
        to_write.update({file_key(photo) or str(photo): (label, str(photo)) for photo, label in changes.items()})


@given(AWKWARD, AWKWARD)
def test_fit_reads_any_accepted_label_and_file_name_as_it_was_decided(scene, tmp_path_factory, name, typed):
    folder = tmp_path_factory.mktemp("any").resolve()
    photo = shutil.copy(scene / "inbox" / ODD_FILE, folder / f"{name}.png")
    try:
        label = clean_label(typed)
    except RCDError:
        assume(False)
    write(folder / "decisions.csv", {photo: label})
    (entry,) = read_data(folder / "decisions.csv").entries
    assert (photo.samefile(entry.path), entry.label) == (True, label)
    assert DecisionsFile(folder / "decisions.csv").labels() == {file_key(photo): label}


def test_unseen_characters_are_dropped_from_a_name_unless_they_shape_it():
    persian = "\u0645\u06cc\u200c\u0631\u0648\u062f"
    typed = ["\ufeffsea\u200b gull\u200e", "un\xadknown", persian]
    assert list(map(clean_label, typed)) == ["sea gull", "unknown", persian]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffpath;label;note\r\nin/a.png;gull;blurred\r\n;;\r\nin/b.png;tern;\r\n",
        "My decisions\n\nLabel\tPath\tnote\ngull\tin\\a.png\tblurred\n tern \tin\\b.png\t\n",
    ],
    ids=["from Excel", "typed on Windows"],
)
def test_an_edited_file_keeps_its_rows_and_columns(tmp_path, text):
    file, photos = tmp_path / "decisions.csv", tmp_path.resolve() / "in"
    file.write_bytes(text.encode())
    write(file, {photos / "a.png": None, photos / "c.png": "owl"})
    rows = [(row["path"][3:], row["label"], row["note"]) for row in csv_rows(file)]
    assert rows == [("a.png", "", "blurred"), ("b.png", "tern", ""), ("c.png", "owl", "")]
