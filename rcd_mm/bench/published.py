"""The figures that the paper publishes, found by a run's record."""

from functools import cache
from pathlib import Path
from typing import Any

from rcd_mm.tabular import read_table

CREDIT = "Sun, Wang and Dong, Recursive Counterfactual Deconfounding for Object Recognition"
SPEED = "images_per_second"
SCORE_OPTION = "model.score"
RCD_SCORE = "max_logit"
RCD_OPTIONS = {
    "model.head.num_reserved": 1024,
    "model.neck.num_steps": 2,
    "model.loss_nc.loss_weight": 1,
    "model.loss_pcl.loss_weight": 1,
    SCORE_OPTION: RCD_SCORE,
}
KEY_COLUMNS = ("data", "backbone", "method", "option")
FIGURE_COLUMNS = (
    "acc",
    *(f"{name}/{tier}" for name in ("auroc", "oscr") for tier in ("easy", "medium", "hard", "all")),
    "macro_f1/all",
    SPEED,
)


def published_figures(record: dict[str, Any]) -> dict[str, float]:
    """The paper's figures for this very setting, under the keys of `metrics.json`. Nothing for any other protocol."""
    method = record["method"]["name"]
    if not record.get("paper_protocol") or (method == "rcd" and record["score"] != RCD_SCORE):
        return {}
    usual = RCD_OPTIONS if method == "rcd" else {}
    changed = [
        f"{key}={value}" for key, value in record.get("options", {}).items() if (key, value) not in usual.items()
    ]
    return dict(_figures().get((record["data"], record["backbone"], method, " ".join(changed)), {}))


@cache
def _figures() -> dict[tuple[str, ...], dict[str, float]]:
    figures: dict[tuple[str, ...], dict[str, float]] = {}
    for row in read_table(Path(__file__).with_name("published.csv"), (*KEY_COLUMNS, *FIGURE_COLUMNS)):
        setting = figures.setdefault(tuple(row[column] for column in KEY_COLUMNS), {})
        setting.update({column: float(row[column]) for column in FIGURE_COLUMNS if row[column]})
    return figures
