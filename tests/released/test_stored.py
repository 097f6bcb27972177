"""The models, checkpoints and bench folders that commit 3bec736 wrote open whole."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import rcd_mm
from tests.apis.commands import csv_rows, rcd

PREDICTION_COLUMNS = ["path", "prediction", "known", "closest", "candidates", "score", "threshold", "error"]
RUN = Path("bench/tiny/rcd/seed0")
FIT = shlex.split(
    "fit photos --method plain --weights none --image-size 28 --epochs 4 --cfg-options model.backbone.embed_dim=8 "
    "model.backbone.depth=1 model.backbone.num_heads=1 model.adapter.hidden_channels=8 "
    "default_hooks.checkpoint.min_seconds=0"
)

pytestmark = pytest.mark.usefixtures("stored")


@pytest.fixture
def steps():
    taken = []
    with register_optimizer_step_post_hook(lambda *_: taken.append(None)):
        yield taken


def assert_same_model(folder, released):
    expected, found = (load_file(Path(each, "model.safetensors")) for each in (released, folder))
    assert_close({name: found[name] for name in expected}, expected, atol=1e-3, rtol=1e-3)


def header(path):
    return Path(path).read_text().splitlines()[0].split(",")


def test_a_model_gives_the_scores_that_it_gave_then():
    rows = csv_rows(RUN / "predictions.csv")
    answers = rcd_mm.load(RUN).predict(f"photos/{row['id']}" for row in rows)
    assert [answer.closest for answer in answers] == [row["closest"] for row in rows]
    assert [answer.score for answer in answers] == pytest.approx([float(row["score"]) for row in rows], abs=1e-4)
    rcd("predict", RUN, "photos/test", "--out", "answers.csv")
    assert header("answers.csv")[: len(PREDICTION_COLUMNS)] == PREDICTION_COLUMNS


def test_a_training_run_resumes_to_the_model_and_the_files_of_a_whole_one(steps):
    rcd("train", "tiny.py", "--work-dir", "stopped_training", "--resume")
    assert len(steps) == 9
    assert_same_model("stopped_training", "finished_training")
    assert sorted(path.name for path in Path("stopped_training").glob("*.pth")) == ["epoch_5.pth", "epoch_6.pth"]
    for name in ("predictions.csv", "per_class.csv"):
        assert header(Path("stopped_training", name))[: len(header(RUN / name))] == header(RUN / name)
    for name in ("metrics.json", "run.json", "model.json"):
        then, now = (json.loads(Path(folder, name).read_text()) for folder in (RUN, "stopped_training"))
        assert then.keys() <= now.keys()


def test_a_checkpoint_is_tested():
    assert "AUROC" in rcd("test", "tiny.py", "stopped_training/epoch_3.pth", "--work-dir", "tested").out


def test_a_fit_resumes_to_the_model_of_a_whole_one(steps):
    rcd(*FIT, "--out", "stopped_fit", "--resume")
    assert len(steps) == 18
    assert_same_model("stopped_fit", "finished_fit")
    assert not list(Path("stopped_fit").rglob("*.pth"))


def test_a_finished_fit_is_left_alone_calibrated_and_replaced(steps):
    rcd(*FIT, "--out", "finished_fit", "--resume")
    assert not steps
    assert rcd_mm.calibrate("finished_fit", accept=0.5).threshold.level == 0.5
    # To this untrained backbone, all photos of a class look the same.
    assert "may be too hopeful" in rcd(*FIT, "--out", "finished_fit", "--overwrite", "--accept", 0.8).said
    assert rcd_mm.load("finished_fit").threshold.level == 0.8


def test_the_config_of_a_fit_trains_its_model_again():
    rcd("train", "finished_fit/fit_config.py", "--data-root", "photos", "--work-dir", "again")
    assert_same_model("again", "finished_fit")


def test_a_bench_folder_gives_its_table_and_a_report_without_training(steps):
    then = csv_rows(shutil.copy("bench/table.csv", "then.csv"))
    assert rcd("bench", "plan.py", "--out", "bench").err.count("finished before") == 2
    assert not steps
    for old, new in zip(then, csv_rows("bench/table.csv"), strict=True):
        assert old.keys() <= new.keys()
        assert (new["name"], float(new["oscr/all"])) == (old["name"], pytest.approx(float(old["oscr/all"])))
    rcd("report", "bench", "--out", "report.html")
    assert "RCD" in Path("report.html").read_text(encoding="utf-8")
