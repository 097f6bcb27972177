"""Intervals and paired tests for predictions, under the keys of `metrics.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import decide
from rcd_mm.osr.intervals import (
    Comparison,
    Components,
    Interval,
    bootstrap,
    delong_components,
    delong_interval,
    holm,
    macro_f1_components,
    mcnemar,
    mean_components,
    paired_delong,
    share_interval,
)
from rcd_mm.osr.metrics import Curves
from rcd_runtime.utils.constants import KNOWN_TIER
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import track

CCR_AT_PERCENT_FPR = (1, 10)
FEWEST_TAIL_IMAGES = 10
"""The bootstrap's interval is too narrow for a CCR whose FPR stands for fewer unknown images."""


@dataclass(frozen=True)
class Contributions:
    """Each image's part in the figures whose interval has a formula, in the order of the images' ids."""

    shares: dict[str, np.ndarray]
    components: dict[str, Components]

    @classmethod
    def from_predictions(
        cls, predictions: Predictions, threshold: float | None = None, classes: Sequence[str] | None = None
    ) -> "Contributions":
        predictions = predictions.sorted_by_id()
        scores, known_rows, correct = predictions.scores, predictions.known_rows(), predictions.correct()
        decisions = decide(predictions, threshold, classes)
        shares, components = {}, {}
        if len(known_rows):
            shares["acc"] = correct
            if threshold is not None:
                shares["accept_rate"] = scores[known_rows] >= threshold
        for tier, rows in predictions.unknown_rows().items():
            if len(known_rows):
                components[f"auroc/{tier}"] = delong_components(scores[known_rows], scores[rows])
                components[f"oscr/{tier}"] = delong_components(scores[known_rows], scores[rows], correct)
                if decisions is not None:
                    components[f"macro_f1/{tier}"] = macro_f1_components(*decisions.take(known_rows, rows))
            if threshold is not None:
                shares[f"reject_rate/{tier}"] = scores[rows] < threshold
        return cls(shares, components)

    @classmethod
    def mean(cls, runs: Sequence["Contributions"]) -> "Contributions":
        """The contributions to the mean figures of runs that differ only in their seed."""
        return cls(
            {key: np.mean([run.shares[key] for run in runs], axis=0) for key in runs[0].shares},
            {key: mean_components([run.components[key] for run in runs]) for key in runs[0].components},
        )

    def intervals(self) -> dict[str, Interval]:
        shares = {key: share_interval(hits) for key, hits in self.shares.items()}
        return shares | {key: delong_interval(components) for key, components in self.components.items()}


def resampled_figures(predictions: Predictions, resamples: int) -> tuple[dict[str, float], dict[str, Interval]]:
    """The figures whose interval has no formula, and their bootstrap intervals unless `resamples` is 0."""
    predictions = predictions.sorted_by_id()
    known, correct = predictions.scores[predictions.known_rows()], predictions.correct()
    tiers = predictions.unknown_rows() if len(known) else {}
    values: dict[str, float] = {}
    intervals: dict[str, Interval] = {}
    for tier, rows in track(tiers.items(), "Resampling"):
        statistic = partial(_curve_figures, known, correct, predictions.scores[rows])
        values |= _in_tier(statistic(np.arange(len(known)), np.arange(len(rows))), tier)
        if resamples:
            intervals |= _in_tier(bootstrap(statistic, len(known), len(rows), resamples), tier)
            for percent in CCR_AT_PERCENT_FPR:
                if percent * len(rows) < 100 * FEWEST_TAIL_IMAGES:
                    intervals.pop(f"ccr{percent}/{tier}", None)
    return values, intervals


def paired_tests(first: Predictions, second: Predictions) -> dict[str, Comparison]:
    """Test first minus second in ACC, and in each tier's AUROC and OSCR. Holm's correction covers all the tests."""
    _require_same_images(first, second)
    ours, theirs = Contributions.from_predictions(first), Contributions.from_predictions(second)
    if "acc" not in ours.shares:
        raise RCDError("A paired test needs known images, and no row has the tier 'known'.")
    tests = {"acc": mcnemar(ours.shares["acc"], theirs.shares["acc"])}
    tests |= {key: paired_delong(components, theirs.components[key]) for key, components in ours.components.items()}
    corrected = holm([test.p_value for test in tests.values()])
    return {key: test._replace(p_value=p_value) for (key, test), p_value in zip(tests.items(), corrected, strict=True)}


def _curve_figures(
    known: np.ndarray, correct: np.ndarray, unknown: np.ndarray, known_draw: np.ndarray, unknown_draw: np.ndarray
) -> dict[str, float]:
    curves = Curves.from_scores(known[known_draw], correct[known_draw], unknown[unknown_draw])
    figures = {"fpr95": curves.fpr95(), "aupr_in": curves.aupr_in(), "aupr_out": curves.aupr_out()}
    resolved = [percent for percent in CCR_AT_PERCENT_FPR if percent * len(unknown) >= 100]
    return (
        figures | {"aurc": curves.aurc()} | {f"ccr{percent}": curves.ccr_at_fpr(percent / 100) for percent in resolved}
    )


def _in_tier(figures: Mapping, tier: str) -> dict:
    return {f"{name}/{tier}": value for name, value in figures.items()}


def _require_same_images(first: Predictions, second: Predictions) -> None:
    """Refuse two sets of predictions that are not of the same images.

    Two programs may label an unknown image differently, so only its id and tier must agree.
    """

    def images_of(side: Predictions) -> list[tuple[str, str, str]]:
        rows = zip(side.ids, side.tiers, side.labels, strict=True)
        return sorted((image, tier, label if tier == KNOWN_TIER else "") for image, tier, label in rows)

    ours, theirs = images_of(first), images_of(second)
    if ours != theirs:
        unmatched = sorted(set(ours) ^ set(theirs))
        example = (
            f" The image {unmatched[0][0]!r} is missing from one, or has another tier or label." if unmatched else ""
        )
        raise RCDError(
            f"A paired test needs the same images in both files; got {len(ours)} and {len(theirs)} rows.{example}"
        )
