"""A plan's `splits`, `scores`, `tune` and `table`, and runs that must not be taken for one another."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mmengine.visualization import LocalVisBackend
from sklearn.metrics import roc_auc_score, roc_curve

import rcd_mm
from rcd_mm.apis.runs import train
from rcd_mm.datasets import OpenSetFolders
from rcd_mm.datasets.base import samples_of
from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import summarise
from rcd_mm.report.sheets import fairness_notes
from rcd_mm.report.tables import write_tables
from rcd_mm.store.results import read_run
from tests.apis.commands import csv_rows, rcd, refusal
from tests.tiny import photo, tiny_config

TUNE = 'tune = dict(grid={"optim_wrapper.optimizer.lr": [1e-9, 0.03]}, scores=["msp", "knn"], folds=3)\n'


def bench(folder, photos, text, *flags, command=rcd):
    folder.mkdir(exist_ok=True)
    tiny_config(photos, "unused", "plain", frozen=True).dump(folder / "mine.py")
    (folder / "plan.py").write_text(f'configs = "mine.py"\n{text}')
    return command("bench", folder / "plan.py", "--out", folder / "out", *flags)


def test_changing_the_test_images_and_their_labels_changes_nothing_that_tune_chooses(photos, tmp_path):
    other, rng = shutil.copytree(photos, tmp_path / "photos"), np.random.default_rng(0)
    for path in (other / "test" / "grey").iterdir():
        photo((200, 50, 40), rng).save(path)
    for old, new in (("red", "was_red"), ("blue", "red"), ("was_red", "blue")):
        (other / "test" / old).rename(other / "test" / new)
    for name, data in {"a": photos, "b": other}.items():
        assert "tuned without test images, in 2 trials on 3 folds" in bench(tmp_path / name, data, TUNE).out + (
            tmp_path / name / "out" / "table_for_paper.md"
        ).read_text(encoding="utf-8")
    trials, again = (csv_rows(tmp_path / name / "out/mine/tuned/tuning/trials.csv") for name in "ab")
    assert trials == again
    assert len({row["oscr/all"] for row in trials}) > 1
    best = json.loads(max(trials, key=lambda row: float(row["oscr/all"]))["options"])
    first, second = (read_run(tmp_path / name / "out/mine/tuned/seed0") for name in "ab")
    assert first.record["tuning"]["chosen"] == second.record["tuning"]["chosen"] == best
    assert first.record["score"] == best["model.score"]
    assert first.metrics["acc"] > second.metrics["acc"] + 0.3


def test_each_class_plays_unknown_in_one_fold_and_no_fold_holds_a_test_image(photos):
    stand_ins = []
    for index in range(3):
        fold = {"split": photos / "split.json", "holdout": 0, "fold": {"index": index, "count": 3}}
        training, asked = (samples_of(OpenSetFolders(photos, part, **fold)) for part in ("train", "test"))
        assert (len(training), len(asked), len({each.path for each in training + asked})) == (56, 64, 120)
        assert {Path(each.path).parents[1].name for each in training + asked} == {"train"}
        stand_ins += {each.label_name for each in asked if each.label < 0}
    assert sorted(stand_ins) == ["blue", "green", "red"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'groups = [dict(methods=m, tune=dict(grid=dict(a=g))) for m, g in [("rcd", [1, 2, 3]), ("plain", [1])]]',
            "would get 1 or 3 tuning trials",
        ),
        ("tune = dict(folds=3)", "nothing to choose from"),
        ('tune = dict(scores="all", metric="fpr95")', "tune.metric must be"),
        ('scores = ["enrgy"]', "Did you mean 'energy'"),
        ('table = dict(metrics=["aurocc"])', "Did you mean 'auroc'"),
        ('table = dict(published=[dict(method="a", source="b", figures=dict(c=dict(acc=93.6)))])', "from 0 to 1"),
    ],
)
def test_a_wrong_plan_is_refused_before_any_run(text, message, photos, tmp_path):
    assert message in bench(tmp_path, photos, text, command=refusal)


def test_a_finished_bench_gets_more_scores_without_its_model_or_images(photos, tmp_path):
    own, run = shutil.copytree(photos, tmp_path / "photos"), tmp_path / "out/mine/seed0"
    bench(tmp_path, own, 'scores = ["adascale"]')
    expected = {
        name: rcd_mm.evaluate(run, own, split=own / "split.json", score=name)[name] for name in ("knn", "adascale")
    }
    shutil.rmtree(own / "test")
    (run / "model.safetensors").unlink()
    table = bench(tmp_path, own, 'scores = ["adascale", "knn", dict(type="knn", k=1), "head"]').out
    assert sorted(path.name for path in (run / "scores").iterdir()) == ["adascale", "knn", "knn,k=1"]
    for name, result in expected.items():
        assert read_run(run / "scores" / name).metrics == pytest.approx(result.metrics)
    assert "test images" in table.partition("\n\n")[2]


@pytest.fixture(scope="module")
def paper(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    for name, known in {"one": ["red", "blue"], "two": ["green", "blue"]}.items():
        (folder / f"{name}.json").write_text(json.dumps({"known": known}))
    text = f"""
data = {{"z & 50%": {str(photos)!r}}}
splits = ["one.json", "two.json"]
grid = {{"model.score": ["knn", "mahalanobis_pp", "feature_norm"]}}
table = dict(
    metrics=["auroc", "fpr95_out"],
    published=[dict(method="Old_way", source="Its README", figures={{"z & 50%": dict(auroc=0.936)}})],
)
"""
    bench(folder, photos, text)
    return folder / "out"


def test_the_table_for_a_paper_has_the_mean_over_splits_and_the_published_figure(paper):
    page = (paper / "table_for_paper.md").read_text(encoding="utf-8")
    rows = {cells[1].strip(): cells[2].strip() for line in page.splitlines() if len(cells := line.split("|")) > 3}
    for score in ("knn", "feature_norm"):
        areas = []
        for path in paper.glob(f"*/mine/score={score}/*/seed0/predictions.csv"):
            tiers, scores = zip(*((row["tier"], float(row["score"])) for row in csv_rows(path)), strict=True)
            areas.append(100 * roc_auc_score(np.array(tiers) == "known", scores))
        (cell,) = (cell for label, cell in rows.items() if score in label)
        assert (len(areas), cell.strip("*")) == (2, f"{np.mean(areas):.1f} ± {np.std(areas, ddof=1):.1f}")
        assert cell.startswith("**") == (score == "knn")
    assert rows["Old_way [1]"] == "93.6"
    assert all(text in page for text in ("the mean over 2 splits", "Its README", "unknown is the positive class"))


def test_splits_that_rank_the_methods_differently_share_one_note_on_settings():
    rows = [SimpleNamespace(title=title, record={}) for title in ("RCD", "RCD", "ARPL", "ARPL")]
    (note,) = {*fairness_notes(rows), *fairness_notes(rows[::-1])}
    assert "settings of ARPL, RCD are compared" in note


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
@pytest.mark.parametrize("name", ["table", "table_for_paper"])
def test_the_latex_compiles(name, paper, tmp_path):
    shutil.copy(paper / f"{name}.tex", tmp_path / "ours.tex")
    page = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{ours}\end{document}"
    (tmp_path / "page.tex").write_text(page)
    done = subprocess.run(["pdflatex", "-halt-on-error", "page"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_tables_keep_the_plans_names_and_order_and_a_slurm_job_may_run_alone(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    (tmp_path / "two.json").write_text('{"known": ["red", "blue"]}')
    text = f'data = {{"zebra": {str(photos)!r}, "apple": dict(root={str(photos)!r}, split="two.json")}}'
    bench(tmp_path, photos, text, "--only", 0)
    assert (tmp_path / "out/zebra/mine/seed0/settings.json").is_file()
    assert re.findall(r"^#+ ([a-z]+)", bench(tmp_path, photos, text).out, re.MULTILINE) == ["zebra", "apple"]


def test_runs_that_differ_in_more_than_the_seed_are_not_averaged(photos, tmp_path):
    for seed, rate in enumerate((0.01, 0.01, 0.02)):
        options = {"randomness.seed": seed, "train_dataloader.dataset.seed": seed, "optim_wrapper.optimizer.lr": rate}
        train(tiny_config(photos, tmp_path / str(seed), "plain", frozen=True, options=options), quiet=True)
    table = write_tables([read_run(tmp_path / str(seed)) for seed in range(3)], tmp_path)
    assert all(f"lr={rate}" in table for rate in (0.01, 0.02))
    assert sorted({row["seeds"] for row in csv_rows(tmp_path / "table.csv")}) == ["1", "2"]


def test_validation_can_have_unknown_images_and_a_logger_gets_the_test_metrics(photos, tmp_path, monkeypatch):
    logged = {}
    monkeypatch.setattr(LocalVisBackend, "add_scalars", lambda _, scalars, *__, **___: logged.update(scalars))
    options = {"val_dataloader.dataset.unknown": {"junk": str(photos / "train" / "unknown")}}
    cfg = tiny_config(photos, tmp_path, "plain", options=options)
    cfg.val_evaluator = {"type": "OSRMetric", "prefix": "val"}
    metrics = train(cfg, quiet=True)
    assert 0 <= logged["val/auroc/junk"] <= 1
    assert logged["osr/auroc/all"] == pytest.approx(metrics["auroc/all"])


def test_a_tier_from_another_data_set_holds_only_the_classes_that_it_names(photos):
    source = {
        "type": "mmpretrain.OpenSetFolders",
        "data_root": photos,
        "classes": ["grey", "red"],
        "own_unknowns": False,
    }
    tested = samples_of(OpenSetFolders(photos, "test", unknown={"x": source}))
    assert sorted(each.label_name for each in tested if each.tier == "x") == ["grey"] * 7 + ["red"] * 7


def test_openoods_figures_are_means_over_tiers_with_unknown_as_the_positive_class():
    tiers = np.repeat(["known", "near_a", "near_b", "far_c"], [200, 40, 160, 60])
    scores = np.random.default_rng(0).normal(np.repeat([2, 1.5, 0, -1], [200, 40, 160, 60]))
    names = ["a"] * len(tiers)
    metrics = summarise(Predictions(list(map(str, range(460))), tiers.tolist(), names, names, scores))
    areas, rates = [], []
    for tier in ("near_a", "near_b"):
        rows = np.isin(tiers, ["known", tier])
        false, true, _ = roc_curve(tiers[rows] == tier, -scores[rows], drop_intermediate=False)
        areas.append(roc_auc_score(tiers[rows] == tier, -scores[rows]))
        rates.append(false[np.argmax(true >= 0.95)])
    assert (metrics["auroc/near"], metrics["fpr95_out/near"]) == pytest.approx((np.mean(areas), np.mean(rates)))


@pytest.mark.parametrize(("script", "last"), [("train", "--work-dir=my run"), ("test", "my run")])
def test_a_slurm_script_hands_its_words_to_srun(script, last, tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "srun").chmod(0o755)
    command = [Path(__file__).parents[2] / "tools" / f"slurm_{script}.sh", "gpu", "job", "a.py", "my run", "--amp"]
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GPUS": "16"}
    words = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert words[:6] == ["-p", "gpu", "--job-name=job", "--gres=gpu:8", "--ntasks=16", "--ntasks-per-node=8"]
    assert (Path(words[-5]).name, *words[-4:]) == (f"{script}.py", "a.py", last, "--amp", "--launcher=slurm")
