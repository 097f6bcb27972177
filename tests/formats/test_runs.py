"""Stored checkpoints, fits and bench folders go on where they stopped."""

import shlex
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import rcd_mm
from tests.apis.commands import csv_rows, model_bytes, rcd
from tests.formats.stored import assert_same_rows, only_format_2, read_json

FIT = shlex.split(
    "fit photos --method plain --weights none --image-size 28 --epochs 4 --cfg-options model.backbone.embed_dim=8 "
    "model.backbone.depth=1 model.backbone.num_heads=1 model.adapter.hidden_channels=8 "
    "default_hooks.checkpoint.min_seconds=0"
)
KERNEL_FIT = shlex.split(
    "fit photos --method kernel --max-error 0.2 --accept 0.9 --weights none --image-size 28 --cfg-options "
    "model.backbone.embed_dim=16 model.backbone.depth=1 model.backbone.num_heads=1 model.backbone.init_values=1.0"
)
PLAIN_STAGE = ("train_cfg.warmup_epochs=2",)
AS_THEN = [f"train_cfg.{key}=False" for key in ("centre_logits", "constant_pool", "fit_head", "share_schedule")]

pytestmark = pytest.mark.usefixtures("workspace")


def assert_same_weights(folder, stored):
    expected, found = (load_file(Path(each, "model.safetensors")) for each in (stored, folder))
    for tensors in (expected, found):
        if (groups := tensors.get("evidence.groups")) is not None:  # Their numbers mean nothing.
            tensors["evidence.groups"] = groups[:, None] == groups
    assert_close({name: found[name] for name in expected}, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("version", "stopped", "options", "steps_left", "finished"),
    [
        (1, "stopped_training", (), 9, "finished_training"),
        (1, "stopped_in_step_2", (), 3, "finished_training"),
        (2, "stopped_in_step_2", (), 6, "finished_training"),
        (2, "stopped_in_plain_stage", PLAIN_STAGE, 30, "finished_with_plain_stage"),
    ],
)
def test_an_rcd_run_resumes_to_the_model_and_the_files_of_a_whole_one(stopped, options, steps_left, finished, steps):
    rcd("train", "tiny.py", "--work-dir", stopped, "--resume", "--cfg-options", *AS_THEN, *options)
    assert len(steps) == steps_left
    if options:  # After a plain stage, the first branch starts from other features than it did then.
        assert (
            load_file(Path(stopped, "model.safetensors")).keys()
            == load_file(Path(finished, "model.safetensors")).keys()
        )
    else:
        assert_same_weights(stopped, finished)
    assert sorted(path.name for path in Path(stopped).glob("*.pth")) == ["epoch_5.pth", "epoch_6.pth"]
    whole = Path("bench/tiny/rcd/seed0")
    for name in ("predictions.csv", "per_class.csv"):
        columns = list(csv_rows(whole / name)[0])
        assert list(csv_rows(Path(stopped, name))[0])[: len(columns)] == columns
    for name in ("metrics.json", "run.json", "model.json"):
        assert read_json(whole, name).keys() <= read_json(stopped, name).keys()


@pytest.mark.parametrize(("version", "stopped"), [(1, "stopped_training"), (2, "stopped_in_plain_stage")])
def test_an_rcd_run_resumes_into_the_default_stages(version, stopped):
    options = ("--cfg-options", *PLAIN_STAGE) if version == 2 else ()
    rcd("train", "tiny.py", "--work-dir", stopped, "--resume", *options)
    weights = rcd_mm.load(stopped).classifier.state_dict()
    assert not weights["neck.sources.1.2.weight"].any()  # The second counterfactual is a stored constant.


def test_a_checkpoint_gives_the_predictions_that_it_gave_then():
    rcd("test", "tiny.py", "stopped_in_step_2/epoch_5.pth", "--work-dir", "tested")
    assert_same_rows("tested/predictions.csv", "expected/tested.csv")


@pytest.mark.parametrize(("version", "steps_left"), [(1, 18), (2, 16)])
def test_a_fit_resumes_to_the_model_of_a_whole_one(steps_left, steps):
    rcd(*FIT, "--out", "stopped_fit", "--resume")
    assert len(steps) == steps_left
    assert_same_weights("stopped_fit", "finished_fit")
    assert not list(Path("stopped_fit").rglob("*.pth"))


@pytest.mark.parametrize(
    ("version", "name", "command"), [(1, "finished_fit", FIT), (2, "finished_fit", FIT), (2, "kernel", KERNEL_FIT)]
)
def test_a_finished_fit_is_left_alone_by_resume_and_replaced_by_overwrite(name, command, steps):
    before = model_bytes(Path(name))
    rcd(*command, "--out", name, "--resume")
    assert not steps
    assert model_bytes(Path(name)) == before
    rcd(*command, "--out", name, "--overwrite", "--accept", 0.8)
    assert rcd_mm.load(name).threshold.level == 0.8


def test_the_config_of_a_fit_trains_its_model_again():
    rcd("train", "finished_fit/fit_config.py", "--data-root", "photos", "--work-dir", "again")
    assert_same_weights("again", "finished_fit")


@only_format_2
def test_the_config_of_a_kernel_fit_gives_its_scores_again(released_fitting):
    rcd("train", "kernel/fit_config.py", "--data-root", "photos", "--work-dir", "again")
    rows = csv_rows("expected/kernel.csv")
    scores = [answer.score for answer in rcd_mm.load("again").predict(row["path"] for row in rows)]
    assert scores == pytest.approx([float(row["score"]) for row in rows], abs=1e-3)


def test_a_bench_folder_gives_its_table_without_training(steps):
    then = csv_rows(shutil.copy("bench/table.csv", "then.csv"))
    assert rcd("bench", "plan.py", "--out", "bench").err.count("finished before") == len(then)
    assert not steps
    for old, new in zip(then, csv_rows("bench/table.csv"), strict=True):
        assert old.keys() <= new.keys()
        assert (new["name"], float(new["oscr/all"])) == (old["name"], pytest.approx(float(old["oscr/all"])))


def test_a_bench_run_s_model_gives_the_scores_in_its_predictions():
    rows = csv_rows("bench/tiny/rcd/seed0/predictions.csv")
    answers = rcd_mm.load("bench/tiny/rcd/seed0").predict(f"photos/{row['id']}" for row in rows)
    assert [answer.closest for answer in answers] == [row["closest"] for row in rows]
    assert [answer.score for answer in answers] == pytest.approx([float(row["score"]) for row in rows], abs=1e-4)
