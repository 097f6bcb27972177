"""`predict` with --resume, --shard and --sort-into, and its warning of drift."""

import csv
import errno
import io
import json
import os
import re
import signal
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rcd_runtime
from rcd_runtime.cli import predict
from rcd_runtime.predict.sorting import folder_name
from tests.apis.commands import csv_rows, predicted, rcd, refusal
from tests.runtime.brightness import Brightness, png

PHOTOS = 20


def write(path, contents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(contents)


def tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(PHOTOS):
        write(f"=inbox/{number:02}, 'é\".png", png(number * 10))
    model = Brightness(classes=("=red", "green", "blue"))
    monkeypatch.setattr(predict, "load", lambda *_: model)
    return model


def stopped_after(photos, model, *words):
    """Run `predict` until it has answered so many more photos, and send it SIGTERM."""
    run, handlers = model.run, [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    model.sizes.clear()
    model.run = lambda pixels: signal.raise_signal(signal.SIGTERM) if sum(model.sizes) == photos else run(pixels)
    try:
        return rcd("predict", "m", "=inbox", "--batch-size", 2, *words, status=143)
    finally:
        del model.run
        model.sizes.clear()
        list(map(signal.signal, (signal.SIGINT, signal.SIGTERM), handlers))


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.txt"])
def test_a_run_that_was_stopped_twice_ends_as_a_whole_one_does(model, name):
    rcd("predict", "m", "=inbox", "--out", f"whole/{name}")
    write(f"out/{name}", b"an older result")
    words = ["--out", f"out/{name}", "--overwrite"]
    assert stopped_after(6, model, *words).err.endswith(f"--out out/{name} --overwrite --resume\n")
    (journal,) = Path("out").glob(".*")
    os.truncate(journal, journal.stat().st_size - 9)
    stopped_after(4, model, *words, "--resume")
    assert "did not write" in refusal("predict", "m", "=inbox", *words[:2], "--resume")
    assert Path("out", name).read_text() == "an older result"
    assert "9 of 20 photos are answered" in rcd("predict", "m", "=inbox", *words, "--resume").err
    assert sum(model.sizes) == 11
    assert tree("out") == tree("whole")


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_a_finished_file_gains_only_new_changed_and_unread_photos(model, name):
    write("=inbox/late.png", b"")
    write(os.fsdecode(b"=inbox/\xff.png"), png(99))
    rcd("predict", "m", "=inbox", "--out", name, "--resume", status=1)
    for photo in ("=inbox/late.png", "=inbox/new.png", "=inbox/03, 'é\".png"):
        write(photo, png(green=200))
        os.utime(photo, ns=(0, os.stat(name).st_mtime_ns + 1))
    model.sizes.clear()
    rcd("predict", "m", "=inbox", "--out", name, "--resume")
    assert sum(model.sizes) == 3
    rcd("predict", "m", "=inbox", "--out", f"whole/{name}")
    assert Path(name).read_bytes() == Path("whole", name).read_bytes()


def test_resuming_keeps_rows_of_other_photos_and_mends_a_cut_line():
    rcd("predict", "m", "=inbox", "--out", "a.csv")
    os.truncate("a.csv", os.path.getsize("a.csv") - 4)
    write("more/x.png", png(77))
    assert "keeps 19 rows" in rcd("predict", "m", "more", "--out", "a.csv", "--resume").err
    assert [float(row["score"]) for row in csv_rows("a.csv")] == [*range(0, 190, 10), 77]


def swap_the_inbox():
    """Another folder takes its name. Its photos are older than any answer, have the same names, and are green."""
    for number in range(PHOTOS):
        write(f"week2/{number:02}, 'é\".png", png(green=100 + number))
    return lambda: (os.rename("=inbox", "week1"), os.rename("week2", "=inbox"))


@pytest.mark.parametrize("how", [[], ["--link"]], ids=["copies", "links"])
@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_photos_of_a_swapped_folder_are_answered_and_sorted_afresh(name, how):
    swap, words = swap_the_inbox(), ["predict", "m", "=inbox", "--resume", "--out"]
    rcd(*words, name, "--sort-into", "sorted", *how)
    swap()
    rcd(*words, name, "--sort-into", "sorted", *how)
    rcd(*words, f"whole/{name}")
    assert Path(name).read_bytes() == Path("whole", name).read_bytes()
    green = tree("=inbox")
    assert {path: each for path, each in tree("sorted").items() if each in green.values()} == {
        f"green/{path}": each for path, each in green.items()
    }


def test_a_stopped_run_keeps_no_answer_for_a_swapped_folder(model):
    swap = swap_the_inbox()
    stopped_after(6, model, "--out", "a.csv")
    swap()
    assert "6 of 40 photos are answered" in rcd("predict", "m", "=inbox", "week1", "--out", "a.csv", "--resume").err
    assert [float(row["score"]) for row in csv_rows("a.csv")] == [*range(100, 120), *range(0, 200, 10)]


def test_a_corrected_answer_follows_its_photo_and_leaves_no_row_behind(model):
    rcd("predict", "m", "=inbox", "--out", "a.csv")
    write("a.csv", Path("a.csv").read_bytes().replace(b",'=red,True", b",blue,True", 1))
    os.rename("=inbox", "week1")
    os.rename("week1/05, 'é\".png", "week1/renamed.png")
    write("=inbox/06, 'é\".png", png(green=99))
    model.sizes.clear()
    rcd("predict", "m", "week1", "--out", "a.csv", "--resume")
    rows = csv_rows("a.csv")
    assert (len(rows), model.sizes) == (PHOTOS, [])
    assert [row["path"] for row in rows if row["prediction"] == "blue"] == ["week1/renamed.png"]
    assert all(row["key"] == f"sha256:{sha256(Path(row['path']).read_bytes()).hexdigest()[:15]}" for row in rows)


@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_row_without_a_key_is_kept_only_for_the_photo_that_gave_it(is_swapped):
    swap = swap_the_inbox()
    rcd("predict", "m", "=inbox", "--out", "a.csv")
    released = re.sub(rb",(key|sha256:\w+)", b"", Path("a.csv").read_bytes())
    write("b.csv", released)
    rcd("predict", "m", "=inbox", "--out", "b.csv")
    write("a.csv", released.replace(b",'=red,True", b",blue,True", 1))
    if is_swapped:
        swap()
    rcd("predict", "m", "=inbox", "--out", "a.csv", "--resume")
    expected = ["green"] * PHOTOS if is_swapped else [""] * 5 + ["blue"] + ["'=red"] * 14
    assert [row["prediction"] for row in csv_rows("a.csv") if row["key"]] == expected


def test_an_answer_does_not_sort_the_next_photo_of_its_name(model):
    answers = model.predict("=inbox")
    swap_the_inbox()()
    assert rcd_runtime.sort_into(answers, "out") == {"left out": PHOTOS}


def as_a_german_spreadsheet_saves(text):
    rows = [[cell.replace(".0", ",0") for cell in reversed(row)] for row in csv.reader(io.StringIO(text))]
    saved = io.StringIO()
    csv.writer(saved, delimiter=";").writerows([*rows, [""] * 12])
    return "\ufeff" + saved.getvalue().replace("True", "TRUE").replace("False", "FALSE").replace("unk", "Unk")


@pytest.mark.parametrize(
    "save",
    [
        str.rstrip,
        as_a_german_spreadsheet_saves,
        lambda text: text.replace("\n", ",\n"),
        lambda text: f"sep=,\n{text}",
        lambda text: f'"sep=,",,,\n{text}',
        lambda text: as_a_german_spreadsheet_saves(text).replace("\ufeff", "\ufeffsep=;\r\n"),
    ],
)
def test_a_file_that_was_only_saved_again_keeps_every_row(save):
    write(" more/x.png", png(77))
    rcd("predict", "m", " more", "=inbox", "--out", "a.csv")
    whole = Path("a.csv").read_bytes()
    write("a.csv", save(Path("a.csv").read_text(encoding="utf-8")).encode())
    rcd("predict", "m", "=inbox", "--shard", "7/99999", "--out", "a.csv", "--resume")
    assert Path("a.csv").read_bytes() == whole


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"path,", b"Monday\r\npath,", "line 1: writing the file again would lose this text"),
        (b"path,", b"sep=,Monday\r\npath,", "line 1: writing the file again would lose this text"),
        (b"\r\n\"'=inbox/01", b",checked\r\n\"'=inbox/01", "line 2: writing the file again would lose this text"),
        (b"sha256:", b"ask Ann ", "line 2: `key` must stay as it was written"),
        (b",verdict", b"", "line 1: there is no 'verdict'"),
        (b",10.0,", b",nan,", "line 3: the score 'nan' is not a finite number"),
        (b"False", b"no", "line 2: `known` must be True or False"),
        (b",unknown,", b",ask Ann,", "line 2: `verdict` must be unknown, unsure, known or error"),
        (b"score", b"points", "no column 'score'"),
    ],
)
def test_an_edit_that_cannot_be_kept_is_named_and_the_file_stays(old, new, cause):
    rcd("predict", "m", "=inbox", "--out", "a.csv")
    write("a.csv", edited := Path("a.csv").read_bytes().replace(old, new, 1))
    assert cause in refusal("predict", "m", "=inbox", "--out", "a.csv", "--resume")
    assert Path("a.csv").read_bytes() == edited


def test_resuming_refuses_another_model_and_a_file_that_was_worked_on(model):
    rcd("predict", "m", "=inbox", "--out", "finished.csv")
    stopped_after(2, model, "--out", "begun.csv")
    write("edited.csv", Path("finished.csv").read_bytes().replace(b"\r\n", b",note\r\n"))
    before, model.id = tree("."), "second"
    causes = {"finished": "model first, not second", "begun": "model first, now second", "edited": "column 'note'"}
    for name, cause in causes.items():
        assert cause in refusal("predict", "m", "=inbox", "--out", f"{name}.csv", "--resume")
    assert "needs --out" in refusal("predict", "m", "=inbox", "--resume")
    assert tree(".") == before
    assert stopped_after(2, model).err == "Stopped.\n"


def test_shards_cover_every_photo_once_although_the_folder_grows_and_is_named_otherwise():
    photos, names = sorted(os.listdir("=inbox")), []
    for index, folder in enumerate(["=inbox", "./=inbox/", os.path.abspath("=inbox")]):
        shard = [Path(row["path"]).name for row in predicted("m", folder, "--shard", f"{index}/3")]
        assert 2 < len(shard) < 13
        names += shard
        write(f"=inbox/0{index}.png", png())
    assert sorted(name for name in names if name in photos) == photos


def test_an_empty_shard_is_an_empty_list_and_no_shard_replaces_another_s_file():
    for _ in range(2):
        rcd("predict", "m", "=inbox", "--shard", "7/99999", "--out", "a.json")
    assert "--shard 7/99999 wrote" in refusal("predict", "m", "=inbox", "--shard", "1/2", "--out", "a.json")
    assert json.loads(Path("a.json").read_text()) == []
    assert "Warning" not in rcd("predict", "m", "=inbox", "--shard", "1/2", "--out", "a_01.json").err
    for shard in ("4/4", "1", "0/0", "a/b"):
        assert "0/4 to 3/4" in refusal("predict", "m", "=inbox", "--shard", shard)


@pytest.mark.parametrize("how", ["copy", "link", "copy with no hard links"])
def test_sorting_moves_and_overwrites_nothing_and_may_be_repeated(how, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if "hard" in how:
        monkeypatch.setattr(os, "link", unsupported)
    photos = {"a/0.png": png(90), "b/0.png": png(91), "b/1.png": png(9), "b/2.png": png(0, 90), "b/3.png": b"no"}
    for name, contents in photos.items():
        write(f"new/{name}", contents)
    write("new/sorted/green/2.png", b"the user's own")
    words = ["predict", "m", "new", "--sort-into", "new/sorted", *(["--link"] if how == "link" else [])]
    assert "1 left out, 4 placed." in rcd(*words, status=1).said
    assert "1 left out, 4 there already." in rcd(*words, status=1).said
    found = tree("new/sorted")
    assert found.pop("green/2.png") == b"the user's own"
    assert sorted((name.partition("/")[0], contents) for name, contents in found.items()) == sorted(
        [("=red", png(90)), ("=red", png(91)), ("unknown", png(9)), ("green", png(0, 90))]
    )
    assert Path("new/sorted/=red/0.png").is_symlink() == (how == "link")
    assert photos.items() <= tree("new").items()


def test_sorting_from_python_and_its_mistakes(model):
    assert rcd_runtime.sort_into(model.predict([*Path("=inbox").iterdir(), png()]), "out") == {
        "placed": PHOTOS,
        "left out": 1,
    }
    assert (len(os.listdir("out/unknown")), len(os.listdir("out/=red"))) == (5, 15)
    assert "another folder" in refusal("predict", "m", "=inbox", "--sort-into", "./=inbox")
    assert "is a file" in refusal("predict", "m", "=inbox", "--sort-into", __file__)
    assert "needs --sort-into" in refusal("predict", "m", "=inbox", "--link")


@given(st.lists(st.text("./\\%2EF \0é", min_size=1, max_size=5) | st.sampled_from(["é" * 150, "é" * 151]), unique=True))
def test_each_class_gets_one_visible_folder_of_its_own(classes):
    names = [folder_name(rcd_runtime.Prediction("a.png", name, True)) for name in classes]
    assert len(set(names)) == len(classes)
    assert not [name for name in names if name[0] == "." or {*name} & {*"/\\\0"} or len(name.encode()) > 255]


@pytest.mark.parametrize(("levels", "is_warned"), [(range(45, 255), False), (range(45, 150), True)])
def test_a_large_run_warns_of_drift_whatever_the_order_of_its_files(levels, is_warned):
    for level in levels:
        for copy in "ab":
            write(f"many/{level:03}{copy}.png", png(level))
    said = rcd("predict", "m", "many", "--out", "a.csv").said
    assert ("have drifted" in said) == ("new classes" in said) == is_warned
