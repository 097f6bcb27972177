"""Stored model folders and exports answer as they did, and can be calibrated, updated and exported."""

from pathlib import Path

import pytest

import rcd_mm
from tests.apis.commands import csv_rows, rcd
from tests.formats.stored import ANSWERING_MODEL, assert_answers_as, assert_same_rows, only_format_2, read_json

NETWORKS = [(version, name) for version in (1, 2) for name in ("finished_fit", "finished_training")]
KERNELS = [(2, "kernel"), (2, "calibrated")]
UPDATE = ("--keep-all", "--max-error", 0.4, "--out", "updated")

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize(("version", "name"), [*NETWORKS, *KERNELS, (2, "rcd_fit")])
def test_a_model_gives_the_answers_that_it_gave_then(name):
    assert_answers_as(name, name)


@pytest.mark.parametrize(("version", "name"), [(1, "finished_training"), (2, "finished_training"), *KERNELS])
def test_another_level_comes_from_the_stored_evidence_and_keeps_the_cap(name):
    rcd("calibrate", name, "--accept", 0.6)
    assert_answers_as(name, f"{name}_at_0.6", without=["model_id"])
    rcd("calibrate", name, "--undo")
    assert_answers_as(name, name, without=["model_id"])


@only_format_2
def test_calibrating_on_other_photos_gives_the_model_that_it_gave_then(released_fitting):
    rcd("calibrate", "kernel", "site", "--accept", 0.8, "--max-error", 0.3, "--out", "again")
    assert_answers_as("again", "calibrated", without=["model_id"])


@only_format_2
@pytest.mark.parametrize("name", ["kernel", "calibrated", "rcd_fit"])
def test_the_assessment_is_read(name):
    assert rcd_mm.load(name).assessment.accuracy == read_json(name, "assessment.json")["accuracy"]


@only_format_2
def test_a_file_of_decisions_updates_the_stored_features(released_fitting):
    """It adds a class and a negative, and relabels a training photo."""
    rcd("update", "kernel", "decisions.csv", *UPDATE)
    assert_answers_as("updated", "updated_by_decisions", without=["model_id"])


@only_format_2
def test_a_file_of_groups_updates_them_once_labels_are_typed_in(workspace, released_fitting):
    rows = Path("groups.csv").read_text().replace("/tmp/rcd_release", str(workspace)).splitlines()
    Path("groups.csv").write_text("".join(f"{row}red\n" if "/test/red/" in row else f"{row}\n" for row in rows))
    rcd("update", "kernel", "groups.csv", *UPDATE)
    assert_answers_as("updated", "updated_by_groups", without=["model_id"])


@only_format_2
def test_a_review_goes_on_with_the_stored_decisions(workspace):
    with rcd_mm.review("kernel", "photos/test", decisions="decisions.csv", open_browser=False, wait=False) as review:
        labels = {Path(path).relative_to(workspace.resolve()).as_posix(): to for path, to in review.decisions.items()}
    assert labels == {
        **{f"photos/test/red/{number}.png": "rouge écarlate" for number in range(4)},
        "photos/test/purple/0.png": "unknown",
        "photos/train/teal/0.png": "green",
    }


def test_evaluate_writes_the_results_that_it_wrote_then(version):
    stored = Path("results").rename("then")
    rcd("evaluate", ANSWERING_MODEL[version], "photos", "--split", "photos/split.json", "--out", "results")
    assert_same_rows("results/predictions.csv", stored / "predictions.csv")
    assert csv_rows("results/per_class.csv")[0].keys() >= csv_rows(stored / "per_class.csv")[0].keys()
    then, now = read_json(stored, "metrics.json"), read_json("results/metrics.json")
    # The release counted an "unsure" photo as accepted, so only the figures that need no threshold are compared.
    keys = [key for key in then if not key.startswith(("accept_rate", "reject_rate", "macro_f1"))]
    assert [now[key] for key in keys] == pytest.approx([then[key] for key in keys])


@pytest.mark.onnx
@pytest.mark.parametrize(
    ("version", "file", "name"),
    [(1, "plain.onnx", "finished_training"), (2, "plain.onnx", "kernel"), (2, "portable.onnx", "calibrated")],
)
def test_an_export_answers_as_its_model_did(file, name):
    assert_answers_as(file, name)


@pytest.mark.onnx
@only_format_2
def test_a_model_is_exported():
    """The tests of `export` do the same for format 1."""
    rcd("export", "calibrated", "today.onnx")
    assert_answers_as("today.onnx", "calibrated")
