import shutil
from pathlib import Path

import rcd_mm
from rcd_runtime.utils.tabular import write_csv
from tests.apis.commands import csv_rows, rcd, refusal
from tests.apis.conftest import NEW, OLD


def folders_of(candidate):
    return {Path(path).parent.name for path in candidate.paths}


def test_rejected_photos_become_classes_once_their_rows_are_labelled(old_model, colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answers = rcd_mm.load(old_model).predict(sorted((colours / "all").glob("*/*.png")))
    rejected = {each.path for each in answers if each.verdict == "unknown"}
    assert f"Photos: 120. Rejected: {len(rejected)}." in rcd("discover", old_model, colours / "all").said
    rows = csv_rows("groups.csv")
    assert list(rows[0]) == ["path", "group", "label", "key"]
    assert sorted(row["path"] for row in rows) == sorted(rejected)
    assert not any(row["label"] for row in rows)

    # Each of the first two groups is named after its first photo.
    names = {row["group"]: Path(row["path"]).parent.name for row in reversed(rows)}
    names = {group: names[group] for group in ("candidate-1", "candidate-2")}
    labelled = [(row["path"], row["group"], names.get(row["group"]), row["key"]) for row in rows[:40]]
    write_csv(tmp_path / "elsewhere/groups.csv", list(rows[0]), labelled)
    result = rcd_mm.update(old_model, tmp_path / "elsewhere/groups.csv", out=tmp_path / "new")
    assert result.model.classes == [*OLD, *sorted(names.values())]
    assert [(change.photos_after, change.after.accuracy) for change in result.classes[3:]] == [(20, 1.0)] * 2


def test_the_largest_group_comes_first_and_a_bad_file_is_left_out(old_model, colours, tmp_path):
    for name, count in zip(NEW, (4, 12, 8), strict=True):
        (tmp_path / name).mkdir()
        for path in sorted((colours / "new" / name).iterdir())[:count]:
            shutil.copy(path, tmp_path / name)
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    found = rcd_mm.discover(old_model, [tmp_path, tmp_path / "cyan"])
    assert [(folders_of(each), len(each.paths)) for each in found.candidates] == [
        ({"cyan"}, 12),
        ({"magenta"}, 8),
        ({"amber"}, 4),
    ]
    assert (found.photos, found.unreadable) == (24, [str(tmp_path / "broken.jpg")])
    assert "broken.jpg" in rcd("discover", old_model, tmp_path, "--out", tmp_path / "g.csv", status=1).err


def test_a_trained_network_groups_without_known_classes(trained_network, colours):
    found = rcd_mm.discover(trained_network, colours / "new", all_photos=True)
    assert not found.tuned
    # Two epochs end in other weights on another processor, and those may split a colour.
    assert all(len(folders_of(each)) == 1 for each in found.candidates)
    largest = found.candidates[: len(NEW)]
    assert sorted(name for each in largest for name in folders_of(each)) == sorted(NEW)
    assert sum(len(each.paths) for each in largest) >= 50


def test_typed_labels_and_other_files_are_not_replaced(old_model, colours, tmp_path):
    out, other = tmp_path / "groups.csv", tmp_path / "notes.csv"
    command = ("discover", old_model, colours / "new/cyan", "--out")
    rcd(*command, out)
    rcd(*command, out)
    out.write_text(typed := out.read_text().replace(",,", ",cyan,", 1))
    other.write_text("mine")
    assert "was changed after rcd discover wrote it" in refusal(*command, out)
    assert "rcd discover did not write" in refusal(*command, other)
    assert "an image" in refusal(*command, tmp_path / "a.jpg", "--overwrite")
    assert (out.read_text(), other.read_text()) == (typed, "mine")
    rcd(*command, out, "--overwrite")
    assert not any(row["label"] for row in csv_rows(out))


def test_groups_without_a_record_are_replaced_only_if_nothing_was_typed(old_model, colours, tmp_path):
    out = tmp_path / "groups.csv"
    command = ("discover", old_model, colours / "new/cyan", "--out", out)
    for rest in ("\na.png,candidate-1,cyan", "\na.png,cyan,", ",note\na.png,candidate-1,,blurred"):
        out.write_text(f"path,group,label{rest}")
        assert "pass --overwrite" in refusal(*command)
    out.write_text("path,group,label\na.png,candidate-1,")
    rcd(*command)
    assert len(csv_rows(out)) == 20


def test_having_nothing_to_group_is_said(old_model, colours, tmp_path):
    said = rcd("discover", old_model, colours / "old/red/0.png", "--out", tmp_path / "g.csv").said
    assert "nothing to group" in said
    assert csv_rows(tmp_path / "g.csv") == []
    assert "no images" in refusal("discover", old_model, tmp_path, "--out", tmp_path / "g.csv")
