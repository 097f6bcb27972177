"""The figures that the paper publishes, found by a run's record."""

from functools import cache
from pathlib import Path
from typing import Any

from rcd_mm.store.results import Run
from rcd_runtime.utils.tabular import read_table

CREDIT = "Sun, Wang and Dong, Recursive Counterfactual Deconfounding for Object Recognition"
SPEED = "images_per_second"
SCORE_OPTION = "model.score"
USUAL_SCORE = "max_logit"
OWN_SCORES = {"camv": "head", "gmvae": "gmvae", "opengan": "opengan", "openhybrid": "head", "trans_aug": "msp"}
THRESHOLD = ("paper", 0.9)
TEST_IMAGES = {  # Each pair counts the known and the unknown images.
    "aircraft": (1668, 1665),
    "cub": (2884, 2910),
    "cars": (4002, 4039),
    "aircraft_vs_cub": (1668, 5794),
    "aircraft_vs_cars": (1668, 8041),
}
RCD_OPTIONS = {
    "model.head.num_reserved": 1024,
    "model.neck.num_steps": 2,
    "model.loss_nc.loss_weight": 1,
    "model.loss_pcl.loss_weight": 1,
}
OPTION_TITLES = {
    "model.head.num_reserved": "reserved logits",
    "model.neck.num_steps": "steps",
    "model.loss_nc.loss_weight": "NC weight",
    "model.loss_pcl.loss_weight": "PCL weight",
    "optim_wrapper.optimizer.lr": "learning rate",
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
    score = OWN_SCORES.get(method, USUAL_SCORE)
    if not record.get("paper_protocol") or record["score"] != score:
        return {}
    usual = {SCORE_OPTION: score} | (RCD_OPTIONS if method == "rcd" else {})
    changed = [
        f"{key}={value}" for key, value in record.get("options", {}).items() if (key, value) not in usual.items()
    ]
    return dict(_figures().get((record["data"], record["backbone"], method, " ".join(changed)), {}))


def comparable_figures(run: Run) -> dict[str, float]:
    """The `published_figures` that also suit the run's test set and threshold, which can change after training."""
    known = len(run.predictions.known_rows())
    if TEST_IMAGES.get(run.record["data"]) != (known, len(run.predictions.ids) - known):
        return {}
    figures = published_figures(run.record)
    if run.threshold is None or (run.threshold.rule, run.threshold.level) != THRESHOLD:
        figures.pop("macro_f1/all", None)
    return figures


@cache
def _figures() -> dict[tuple[str, ...], dict[str, float]]:
    figures: dict[tuple[str, ...], dict[str, float]] = {}
    for row in read_table(Path(__file__).with_name("published.csv"), (*KEY_COLUMNS, *FIGURE_COLUMNS)):
        setting = figures.setdefault(tuple(row[column] for column in KEY_COLUMNS), {})
        setting.update({column: float(row[column]) for column in FIGURE_COLUMNS if row[column]})
    return figures
