"""Folders with links, which could make a listing endless."""

from rcd_runtime.data.reading import read_data
from rcd_runtime.scan import find_images
from tests.runtime.data.layouts import write_folders


def test_folders_that_link_to_each_other_give_each_file_once_in_its_own_class(tmp_path):
    names = list("abcdefg")
    write_folders(tmp_path, dict.fromkeys(names, 1))
    for name in names:
        for other in set(names) - {name}:
            (tmp_path / name / f"to_{other}").symlink_to(tmp_path / other)
    assert find_images([tmp_path]) == [str(tmp_path / name / "0.png") for name in names]
    assert len(find_images([tmp_path / "a"])) == 7
    catalogue = read_data(tmp_path)
    assert [(entry.id, entry.label) for entry in catalogue.entries] == [(f"{name}/0.png", name) for name in names]
    assert "Left out links to folders that are listed already (42)" in catalogue.notes[0]


def test_a_part_that_is_a_link_to_another_part_is_listed(tmp_path):
    write_folders(tmp_path, {"train/cat": 1, "test/cat": 2})
    (tmp_path / "val").symlink_to("test")
    assert [len(read_data(tmp_path).part(part)) for part in ("train", "val", "test")] == [1, 2, 2]
