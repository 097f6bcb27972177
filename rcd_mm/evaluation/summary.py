"""Every metric of a test set as one flat dictionary, and that dictionary as a table."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from rcd_mm.evaluation.predictions import MERGED_TIER, Predictions
from rcd_mm.osr.intervals import SIGNIFICANCE, Comparison, Interval
from rcd_mm.osr.metrics import Curves, as_scores, macro_f1, threshold_free_metrics
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.errors import RCDError

TITLES = {
    "acc": "ACC",
    "accept_rate": "Accepted",
    "auroc": "AUROC",
    "oscr": "OSCR",
    "fpr95": "FPR@95",
    "fpr95_out": "FPR@95-out",
    "aupr_in": "AUPR-in",
    "aupr_out": "AUPR-out",
    "aurc": "AURC",
    "ccr1": "CCR@FPR=1%",
    "ccr10": "CCR@FPR=10%",
    "macro_f1": "Macro-F1",
    "reject_rate": "Rejected",
}
LOWER_IS_BETTER = ("fpr95", "fpr95_out", "aurc")
POSITIVE_CLASS_NOTE = (
    "Known is the positive class, except in figures that end in -out. Lower is better for FPR@95 and AURC."
)
FPR95_CONVENTIONS = ("known", "openood")
TIER_FAMILIES = ("near", "far")
"""As in OpenOOD, the figures of `near` are the plain means of those of the tiers `near_...`."""


class Decisions(NamedTuple):
    """Labels and answers at one threshold as class numbers, with UNKNOWN for an unknown label or a rejection."""

    labels: np.ndarray
    answers: np.ndarray
    num_classes: int

    def take(self, known_rows: np.ndarray, unknown_rows: np.ndarray) -> "Decisions":
        rows = np.concatenate([known_rows, unknown_rows])
        return Decisions(self.labels[rows], self.answers[rows], self.num_classes)


def decide(predictions: Predictions, threshold: float | None, classes: Sequence[str] | None = None) -> Decisions | None:
    """The answers at `threshold`. None without one, or if a file leaves the closest class of some images blank."""
    if threshold is None or not all(predictions.closest):
        return None
    known_rows = predictions.known_rows()
    known_labels = [predictions.labels[row] for row in known_rows.tolist()]
    names = sorted({*(classes or ()), *known_labels, *predictions.closest})
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.full(len(predictions.ids), UNKNOWN)
    labels[known_rows] = [numbers[name] for name in known_labels]
    answers = np.where(predictions.scores >= threshold, [numbers[name] for name in predictions.closest], UNKNOWN)
    return Decisions(labels, answers, len(names))


def summarise(
    predictions: Predictions,
    threshold: float | None = None,
    classes: Sequence[str] | None = None,
    fpr95: str = "known",
) -> dict[str, float]:
    """The contents of `metrics.json`. A figure is left out when the images or the threshold that it needs are absent.

    Macro-F1 averages over `classes` and every other known class that the predictions name. `fpr95="openood"` adds
    OpenOOD's convention as `fpr95_out`, and so do near or far tiers.
    """
    if fpr95 not in FPR95_CONVENTIONS:
        raise RCDError(f"fpr95 must be one of {', '.join(FPR95_CONVENTIONS)}; got {fpr95!r}.")
    families = tier_families(predictions.tiers)
    scores = as_scores(predictions.scores, "test")
    known_rows, correct = predictions.known_rows(), predictions.correct()
    decisions = decide(predictions, threshold, classes)
    metrics = {}
    if len(known_rows):
        metrics["acc"] = float(correct.mean())
        if threshold is not None:
            metrics["accept_rate"] = float(np.mean(scores[known_rows] >= threshold))
    for tier, rows in predictions.unknown_rows().items():
        if len(known_rows):
            figures = threshold_free_metrics(scores[known_rows], correct, scores[rows])
            if families or fpr95 == "openood":
                figures["fpr95_out"] = Curves.from_scores(scores[known_rows], correct, scores[rows]).fpr95_out()
            metrics |= {f"{name}/{tier}": value for name, value in figures.items() if name != "acc"}
            if decisions is not None:
                metrics[f"macro_f1/{tier}"] = macro_f1(*decisions.take(known_rows, rows))
        if threshold is not None:
            metrics[f"reject_rate/{tier}"] = float(np.mean(scores[rows] < threshold))
    for family, tiers in families.items():
        for name in (name for name in TITLES if f"{name}/{tiers[0]}" in metrics):
            metrics[f"{name}/{family}"] = float(np.mean([metrics[f"{name}/{tier}"] for tier in tiers]))
    return metrics


def tier_families(tiers: Iterable[str]) -> dict[str, list[str]]:
    """The near and the far tiers among these.

    >>> tier_families(["known", "far_svhn", "far_mnist", "nearby"])
    {'far': ['far_mnist', 'far_svhn']}
    """
    present = set(tiers)
    members = {family: sorted(tier for tier in present if tier.startswith(f"{family}_")) for family in TIER_FAMILIES}
    return {family: own for family, own in members.items() if own and family not in present}


def tier_title(tier: str) -> str:
    return "medium + hard" if tier == MERGED_TIER else tier


def interval_text(interval: Interval | None, signed: bool = False) -> str:
    if interval is None or math.isnan(interval.low):
        return ""
    return f"{interval.low:+.3f} to {interval.high:+.3f}" if signed else f"{interval.low:.3f} to {interval.high:.3f}"


def p_value_text(p_value: float) -> str:
    if math.isnan(p_value):
        return ""
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def verdict(test: Comparison) -> str:
    """A paired test in plain words."""
    if math.isnan(test.p_value):
        return "cannot be tested"
    if test.p_value >= SIGNIFICANCE:
        return "within noise"
    return "better" if test.difference > 0 else "worse"


def metrics_table(metrics: Mapping[str, float]) -> Table:
    """A row for each tier of unknown images, under the figures of the known images. It fits 80 columns."""
    by_tier: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        name, _, tier = key.partition("/")
        if tier:
            by_tier.setdefault(tier, {})[name] = value
    names = [name for name in TITLES if any(name in figures for figures in by_tier.values())]
    if "fpr95_out" in names:  # Both would not fit.
        names.remove("fpr95")
    known = ", ".join(f"{TITLES[name]} {metrics[name]:.3f}" for name in ("acc", "accept_rate") if name in metrics)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0, title_justify="left", caption_justify="left")
    if not by_tier:
        table.add_column(f"Known images: {known}" if known else "No known images")
        table.add_row("The other figures need unknown images." if known else "Rejection rates need a threshold.")
        return table
    table.title = f"Known images: {known}" if known else None
    table.caption = POSITIVE_CLASS_NOTE if known else None
    table.add_column("Unknown images", overflow="fold")
    for name in names:
        table.add_column(TITLES[name], justify="right", min_width=6, no_wrap=True)
    for tier, figures in by_tier.items():
        table.add_row(Text(tier_title(tier)), *(f"{figures[name]:.3f}" if name in figures else "" for name in names))
    return table
