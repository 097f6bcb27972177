from pathlib import Path

import pytest
from mmengine.config import Config

from rcd_mm.report import published
from rcd_mm.report.published import comparable_figures, published_figures
from rcd_mm.report.tables import write_tables
from rcd_runtime.utils.tabular import read_table
from tests.evaluation.simulated import make_record, make_run, simulate

CONFIGS = Path(__file__).parents[2] / "configs"
AS_PUBLISHED = {"data": "aircraft", "paper_protocol": True}


def hard_oscr(**changes):
    return published_figures(make_record(**AS_PUBLISHED | changes)).get("oscr/hard")


@pytest.mark.parametrize(
    ("changes", "figure"),
    [
        ({}, 0.785),
        ({"backbone": "resnet50"}, 0.756),
        ({"data": "cub"}, 0.822),
        ({"method": "plain", "options": {"model.score": "max_logit"}}, 0.686),
        ({"options": {"model.head.num_reserved": 64}}, 0.764),
        ({"options": {"model.neck.num_steps": 1, "model.head.num_reserved": 1024}}, 0.736),
        ({"options": {"model.loss_nc.loss_weight": 1.0, "model.loss_pcl.loss_weight": 1.0}}, 0.785),
    ],
)
def test_the_papers_settings_find_their_figure(changes, figure):
    assert hard_oscr(**changes) == figure


@pytest.mark.parametrize(
    "changes",
    [
        {"paper_protocol": False},
        {"score": "energy"},
        {"method": "plain", "score": "energy"},
        {"method": "logitnorm"},
        {"backbone": "resnet18"},
        {"data": "birds"},
        {"options": {"model.loss_nc.loss_weight": 10}},
        {"options": {"model.neck.num_steps": 1, "model.head.num_reserved": 64}},
    ],
    ids=str,
)
def test_any_other_setting_finds_none(changes):
    assert hard_oscr(**changes) is None


def test_every_published_method_finds_its_figures_with_the_score_of_its_config():
    rows = read_table(Path(published.__file__).with_name("published.csv"), ("method", "backbone"))
    for method, backbone in {row["method"]: row["backbone"] for row in rows}.items():
        score = Config.fromfile(CONFIGS / method / "method.py").model.score
        assert hard_oscr(method=method, backbone=backbone, score=score), method


def test_tables_show_the_figure_only_on_the_papers_test_set(tmp_path):
    whole = make_run(tmp_path / "whole", simulate(known=1668, each_tier=555), **AS_PUBLISHED)
    assert "paper 0.785" in write_tables([whole], tmp_path)
    assert "paper 0.785" in (tmp_path / "table.tex").read_text()
    assert read_table(tmp_path / "table.csv", ["oscr/hard:paper"])[0]["oscr/hard:paper"] == "0.785"
    assert "paper" not in write_tables([make_run(tmp_path / "part", simulate(), **AS_PUBLISHED)], tmp_path)


@pytest.mark.parametrize(("rule", "expected"), [("paper", {"macro_f1/all": 0.568}), ("conformal", {})])
def test_macro_f1_needs_the_papers_threshold(tmp_path, rule, expected):
    predictions = simulate(known=1668, each_tier=5794, tiers={"all": 0})
    run = make_run(tmp_path, predictions, rule=rule, data="aircraft_vs_cub", paper_protocol=True)
    assert comparable_figures(run) == expected
