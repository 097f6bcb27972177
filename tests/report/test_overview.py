"""The table for a paper."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from rcd_mm.report.sheets import fairness_notes
from tests.apis.commands import csv_rows
from tests.bench.plans import bench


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
    for score, title in {"knn": "KNN", "feature_norm": "Feature norm"}.items():
        areas = []
        for path in paper.glob(f"*/mine/score={score}/*/seed0/predictions.csv"):
            tiers, scores = zip(*((row["tier"], float(row["score"])) for row in csv_rows(path)), strict=True)
            areas.append(100 * roc_auc_score(np.array(tiers) == "known", scores))
        (cell,) = (cell for label, cell in rows.items() if title in label)
        assert (len(areas), cell.strip("*")) == (2, f"{np.mean(areas):.1f} ± {np.std(areas, ddof=1):.1f}")
        assert cell.startswith("**") == (score == "knn")
    assert rows["Old_way [1]"] == "93.6"
    assert all(text in page for text in ("the mean over 2 splits", "Its README", "unknown is the positive class"))


def test_splits_that_rank_the_methods_differently_share_one_note_on_settings():
    runs = [SimpleNamespace(classes=["gull", "tern"])]
    rows = [SimpleNamespace(title=title, record={}, runs=runs) for title in ("RCD", "RCD", "ARPL", "ARPL")]
    (note,) = fairness_notes([rows, rows[::-1], rows[:2]])
    assert "settings of ARPL, RCD are compared" in note


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
@pytest.mark.parametrize("name", ["table", "table_for_paper"])
def test_the_latex_compiles(name, paper, tmp_path):
    shutil.copy(paper / f"{name}.tex", tmp_path / "ours.tex")
    page = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{ours}\end{document}"
    (tmp_path / "page.tex").write_text(page)
    done = subprocess.run(["pdflatex", "-halt-on-error", "page"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
