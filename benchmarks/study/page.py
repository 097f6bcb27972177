"""Writes docs/results.md from the stored figures."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean, stdev

from jinja2 import StrictUndefined, Template

from benchmarks.study import confounder, finetuned, promise, testing, trials
from benchmarks.study.protocol import DATA_SETS, FROZEN, Row, grouped, means, stored
from rcd_mm.apis.configs import load_method
from rcd_mm.osr.intervals import SIGNIFICANCE
from rcd_runtime.utils.tabular import markdown_table

PAGE = Path(__file__).parents[2] / "docs" / "results.md"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def texts(cells: Sequence[object]) -> list[str]:
        return [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells]

    return markdown_table(header, map(texts, rows))


def _mean(rows: Sequence[Row], key: str) -> float:
    return mean(float(row[key]) for row in rows)


def _with_spread(rows: Sequence[Row], key: str) -> str:
    """Empty for a figure that was not measured."""
    if not rows[0][key]:
        return ""
    spread = f" ± {stdev(float(row[key]) for row in rows):.3f}" if len(rows) > 1 else ""
    return f"{_mean(rows, key):.3f}{spread}"


def _title(method: str) -> str:
    """The method's title, with † for a reconstruction and ‡ for extra images."""
    if method == testing.BEYOND:
        return trials.deep_adapter().name + " †"
    facts = load_method(method).method
    return facts.title + " †" * (facts.fidelity == "reconstructed") + " ‡" * facts.get("extra_data", False)


def _gap(comparison: Row) -> str:
    if not comparison["gap"]:
        return "the reference"
    return f"{float(comparison['gap']):+.3f}" + ", within noise" * (float(comparison["holm"]) >= SIGNIFICANCE)


def tested_frozen() -> str:
    runs = grouped(stored(f"test_{FROZEN}", testing.RUN_COLUMNS), "method", "data")
    rows: dict[str, list[object]] = {}
    for each in stored(f"comparisons_{FROZEN}", testing.COMPARISON_COLUMNS):
        seeds = runs[each["method"], each["data"]]
        row = rows.setdefault(each["method"], [_title(each["method"]), seeds[0]["score"]])
        row += [_mean(seeds, "acc"), _with_spread(seeds, "oscr/all"), _gap(each)]
    header = [column for data in DATA_SETS for column in (f"ACC, {data}", "OSCR", "Gap")]
    return _table(("Method", "Score", *header), sorted(rows.values(), key=lambda row: str(row[3]), reverse=True))


def tested_finetuned(step: str) -> str:
    """RCD beside the plain classifier, by the largest logit and by the score that validation chose for each."""
    runs = grouped(stored(step, finetuned.COLUMNS), "data", "trial", "score")
    (plain, plain_score), (rcd, rcd_score) = finetuned.chosen()
    pairs = [("max_logit", "max_logit")] + [(plain_score, rcd_score)] * (step == finetuned.TEST)
    rows = []
    for data in (data for data in DATA_SETS if (data, rcd.name, "max_logit") in runs):
        for scores in pairs:
            sides = runs[data, plain.name, scores[0]], runs[data, rcd.name, scores[1]]
            gap = _mean(sides[1], "oscr/all") - _mean(sides[0], "oscr/all")
            figures = [_mean(side, "acc") for side in sides] + [_with_spread(side, "oscr/all") for side in sides]
            rows.append([data, " and ".join(dict.fromkeys(scores)), len(sides[1]), *figures, f"{gap:+.3f}"])
    return _table(("Data", "Score", "Seeds", "ACC, plain", "ACC, RCD", "OSCR, plain", "OSCR, RCD", "Gap"), rows)


def finetuned_tuning() -> str:
    figures = means(stored(finetuned.TUNING), "trial", "score")
    names = sorted({trial for trial, _ in figures})
    rows = [[name, *(figures.get((name, score), "") for score in finetuned.SCORES)] for name in names]
    return _table(("Trial", *finetuned.SCORES), rows)


def defaults() -> str:
    """Each candidate under its best score."""
    rows, by_count = [], means(stored("defaults"), "trial", "score", "classes")
    for (trial,), own in grouped(stored("defaults"), "trial").items():
        (score,), oscr = max(means(own, "score").items(), key=lambda pair: pair[1])
        if "epochs" not in trial:
            rows.append([trial, score, *(by_count[trial, score, str(count)] for count in trials.CLASS_COUNTS), oscr])
    counts = (f"{count or 'All'} classes" for count in trials.CLASS_COUNTS)
    return _table(("Method", "Score", *counts, "Mean"), sorted(rows, key=lambda row: -row[-1]))


def confounded(step: str) -> str:
    groups = grouped(stored(step, confounder.COLUMNS), "trial")
    rows = [
        [trial, *(_with_spread(seeds, key) for key in confounder.COLUMNS[2:])] for (trial,), seeds in groups.items()
    ]
    header = "Model", "ACC, the class's border", "ACC, a random border", "Follows a wrong border", "ACC, clean photos"
    return _table(header, rows)


def promised() -> str:
    groups = grouped(stored("promise", promise.COLUMNS), "data", "threshold")
    rows = [
        [data, threshold, *(_with_spread(seeds, key) for key in testing.FIGURES)]
        for (data, threshold), seeds in groups.items()
    ]
    return _table(("Data", "Threshold", "ACC", "AUROC", "OSCR", "Known accepted", "Unknown rejected"), rows)


def render() -> str:
    text = Path(__file__).with_name("results.md.jinja").read_text(encoding="utf-8")
    tables = tested_frozen, tested_finetuned, finetuned_tuning, defaults, confounded, promised
    template = Template(text, undefined=StrictUndefined, keep_trailing_newline=True)
    return template.render({table.__name__: table for table in tables})
