"""Every metric, with intervals and paired tests, from a predictions file written by any program."""

import argparse
import json
import math
from collections.abc import Mapping

from rich.table import Table

from rcd_mm.evaluation.predictions import COLUMNS, Predictions, read_predictions
from rcd_mm.evaluation.summary import (
    FPR95_CONVENTIONS,
    POSITIVE_CLASS_NOTE,
    TITLES,
    Contributions,
    interval_text,
    p_value_text,
    paired_tests,
    plain_table,
    resampled_figures,
    significance,
    summarise,
    tier_families,
    tier_title,
)
from rcd_mm.osr.intervals import RESAMPLES, Comparison
from rcd_runtime.cli.common import results_console
from rcd_runtime.data.names import spelling_key
from rcd_runtime.utils import limits
from rcd_runtime.utils.constants import KNOWN_TIER
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import show

SLOW_RESAMPLING_IMAGES = 50_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE.csv",
        help=f"a row for each test image, with the columns {', '.join(COLUMNS)} and, if it has them, verdict",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="T",
        help="accept scores of T or more, in the place of any verdicts in the file; macro-F1 and the accept and reject "
        "rates need one or the other. Choose T on held-out images, not on this file",
    )
    parser.add_argument(
        "--against",
        metavar="OTHER.csv",
        help="test the gaps in ACC, AUROC and OSCR to another method's predictions for the same images",
    )
    parser.add_argument(
        "--resamples",
        type=int,
        default=RESAMPLES,
        metavar="N",
        help=f"bootstrap draws for the intervals of FPR@95, AUPR, AURC and CCR; 0 skips them (default: {RESAMPLES})",
    )
    parser.add_argument(
        "--fpr95",
        choices=FPR95_CONVENTIONS,
        default="known",
        help="openood adds fpr95_out, the FPR@95 in which unknown is the positive class (default: known)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print one object with the keys of metrics.json and no intervals; --against adds difference/KEY and "
        "p_holm/KEY",
    )


def run(args: argparse.Namespace) -> int:
    if args.threshold is not None and not math.isfinite(args.threshold):
        raise RCDError(f"--threshold must be a finite number; got {args.threshold}.")
    limits.RESAMPLES.check(args.resamples, "--resamples")
    predictions, metrics = _read(args.file, args.threshold, args.fpr95)
    tests = paired_tests(predictions, _read(args.against, None)[0]) if args.against else {}

    if args.json:
        gaps = {f"difference/{key}": test.difference for key, test in tests.items()}
        p_values = {f"p_holm/{key}": test.p_value for key, test in tests.items() if not math.isnan(test.p_value)}
        print(json.dumps(metrics | gaps | p_values, indent=1))
        return 0

    out = results_console()
    out.print(_figures_table(predictions, metrics, args.resamples))
    out.print(f"\n{POSITIVE_CLASS_NOTE} Intervals cover the draw of test images, and not the seed of training.")
    if tests:
        out.print(f"\n{args.file} minus {args.against}:")
        out.print(_tests_table(tests))
    return 0


def _read(path: str, threshold: float | None, fpr95: str = "known") -> tuple[Predictions, dict[str, float]]:
    """A file's predictions and metrics, with a notice for each sign that its columns mean something else."""
    predictions = read_predictions(path)
    if threshold is not None:
        if predictions.have_verdict("unsure").any():
            show(f"{path}: --threshold replaces the file's verdicts, so no image counts as unsure.")
        predictions = predictions.at_threshold(threshold)
    metrics = summarise(predictions, fpr95=fpr95)
    if not metrics:
        raise RCDError(
            f"{path} has no row with the tier 'known'. Give known images that tier, or pass --threshold to see how "
            "many unknown images are rejected."
        )
    pairs = [(predictions.labels[row], predictions.closest[row]) for row in predictions.known_rows().tolist()]
    near_misses = [pair for pair in pairs if pair[0] != pair[1] and spelling_key(pair[0]) == spelling_key(pair[1])]
    if near_misses:
        show(f"{path}: {near_misses[0][0]!r} and {near_misses[0][1]!r} count as two classes.")
    elif metrics.get("acc") == 0:
        show(f"{path}: `closest` never equals `label`. Do both columns name the classes in the same way?")
    known_labels = {label for label, _ in pairs}
    for tier, label in zip(predictions.tiers, predictions.labels, strict=True):
        if tier != KNOWN_TIER and label in known_labels:
            show(f"{path}: an image of the known class {label!r} has the tier {tier!r}, so it is unknown.")
            break
    if metrics.get("auroc/all", 1) < 0.5:
        show(f"{path}: AUROC is below 0.5. Scores must rise for known images; negate them if yours fall.")
    if predictions.verdicts and not all(predictions.closest):
        show(f"{path}: macro-F1 is left out, since it needs `closest` for unknown images too.")
    return predictions, metrics


def _figures_table(predictions: Predictions, metrics: dict[str, float], resamples: int) -> Table:
    if resamples * len(predictions.ids) > SLOW_RESAMPLING_IMAGES:
        show(f"Resampling {len(predictions.ids):,} images {resamples:,} times; --resamples 0 skips this.")
    values, intervals = resampled_figures(predictions, resamples)
    values |= metrics
    intervals |= Contributions.from_predictions(predictions).intervals()

    table = plain_table("Images", "Metric", "Value", "95% interval")
    rows_by_tier = {KNOWN_TIER: predictions.known_rows()} | predictions.unknown_rows()
    headings = {tier: f"{tier_title(tier)} ({len(rows):,})" for tier, rows in rows_by_tier.items()}
    headings |= {family: f"{family} (mean)" for family in tier_families(predictions.tiers)}
    for tier, heading in headings.items():
        for name, title in TITLES.items():
            key = name if tier == KNOWN_TIER else f"{name}/{tier}"
            if key in values:
                table.add_row(heading, title, f"{values[key]:.3f}", interval_text(intervals.get(key)))
                heading = ""
        table.add_section()
    return table


def _tests_table(tests: Mapping[str, Comparison]) -> Table:
    table = plain_table("Images", "Metric", "Gap", "95% interval", "p (Holm)", "Result")
    for key, test in tests.items():
        name, _, tier = key.partition("/")
        table.add_row(
            tier_title(tier or KNOWN_TIER),
            TITLES[name],
            f"{test.difference:+.3f}",
            interval_text(test.interval, signed=True),
            p_value_text(test.p_value),
            significance(test),
        )
    return table
