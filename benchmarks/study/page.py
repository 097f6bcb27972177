"""Writes docs/results.md from the stored figures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import mean, stdev

from jinja2 import StrictUndefined, Template

from benchmarks.study import confounder, promise, testing, trials
from benchmarks.study.protocol import DATA_SETS, FINETUNED, FROZEN, OWN_SCORE, Row, grouped, means, stored
from rcd_mm.apis.configs import load_method
from rcd_mm.evaluation.summary import p_value_text
from rcd_mm.osr.intervals import SIGNIFICANCE
from rcd_runtime.utils.tabular import markdown_table

PAGE = Path(__file__).parents[2] / "docs" / "results.md"
_SHOWN_SCORES = 4
_TEST_HEADER = "Score", "ACC", "AUROC", "OSCR", "95% interval", "OSCR gap", "p"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def texts(cells: Sequence[object]) -> list[str]:
        return [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells]

    return markdown_table(header, map(texts, rows))


def _mean(rows: Sequence[Row], key: str) -> float:
    return mean(float(row[key]) for row in rows)


def _with_spread(rows: Sequence[Row], key: str) -> str:
    """Empty for a figure that was not measured."""
    return f"{_mean(rows, key):.3f} ± {stdev(float(row[key]) for row in rows):.3f}" if rows[0][key] else ""


def _title(method: str) -> str:
    """The method's title, with † for a reconstruction and ‡ for extra images."""
    if method == testing.BEYOND:
        return trials.best("beyond", trials.beyond())[0].name + " †"
    facts = load_method(method).method
    return facts.title + " †" * (facts.fidelity == "reconstructed") + " ‡" * facts.get("extra_data", False)


def _verdict(comparison: Row) -> list[str]:
    if not comparison["gap"]:
        return ["the reference", ""]
    gap, p_value = float(comparison["gap"]), float(comparison["holm"])
    word = "within noise" if p_value >= SIGNIFICANCE else "better" if gap > 0 else "worse"
    return [f"{gap:+.3f}, {word}", p_value_text(p_value)]


def _test_figures(setting: str, data: str) -> Iterator[tuple[Row, list[object]]]:
    """Each method's first run, and its cells under `_TEST_HEADER`."""
    runs = grouped(stored(f"test_{setting}", testing.RUN_COLUMNS), "data", "method")
    for each in stored(f"comparisons_{setting}", testing.COMPARISON_COLUMNS):
        if each["data"] == data:
            seeds, interval = runs[data, each["method"]], f"{float(each['low']):.3f} to {float(each['high']):.3f}"
            figures = _mean(seeds, "acc"), _mean(seeds, "auroc/all"), _with_spread(seeds, "oscr/all"), interval
            yield seeds[0], [seeds[0]["score"], *figures, *_verdict(each)]


def tested_frozen(data: str) -> str:
    rows = [[_title(run["method"]), *cells] for run, cells in _test_figures(FROZEN, data)]
    return _table(("Method", *_TEST_HEADER), sorted(rows, key=lambda row: str(row[4]), reverse=True))


def tested_finetuned() -> str:
    rows = []
    for data in DATA_SETS:
        for run, cells in _test_figures(FINETUNED, data):
            name, _, rate = run["trial"].partition(trials.BEFORE_RATE)
            rows.append([data, name + " †" * (run["method"] != testing.REFERENCE), rate, *cells])
    return _table(("Data", "Method", "Rate", *_TEST_HEADER), rows)


def validated(step: str) -> str:
    """Each trial under the score that suits it best."""
    rows = []
    for (trial,), own in grouped(stored(step), "trial").items():
        by_score = means(own, "score")
        # A method's own score comes first, so in reverse a tie goes to a score that has a name.
        (score,) = max(reversed(by_score), key=by_score.__getitem__)
        chosen = [row for row in own if row["score"] == score]
        by_data = means(chosen, "data")
        name = "its own" if score == OWN_SCORE else score
        rows.append([trial, name, _mean(chosen, "acc"), *(by_data[(data,)] for data in DATA_SETS), by_score[(score,)]])
    return _table(("Trial", "Best score", "ACC", *(f"OSCR, {data}" for data in DATA_SETS), "OSCR, mean"), rows)


def tuning() -> str:
    best: dict[str, dict[str, float]] = defaultdict(dict)
    for (trial, _), oscr in means(stored("tuning"), "trial", "score").items():
        method, _, rate = trial.partition(trials.BEFORE_RATE)
        best[method][rate] = max(oscr, best[method].get(rate, 0))
    ranked = sorted(best, key=lambda method: -max(best[method].values()))
    rows = [[_title(method), *(best[method].get(str(rate), "") for rate in trials.RATES)] for method in ranked]
    return _table(("Method", *(f"Rate {rate}" for rate in trials.RATES)), rows)


def finetuned_tuning() -> str:
    by_rate: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for (trial, score), oscr in means(stored(trials.FINETUNED_TUNING), "trial", "score").items():
        name, _, rate = trial.partition(trials.BEFORE_RATE)
        by_rate[name, score][rate] = oscr
    rates = sorted({rate for own in by_rate.values() for rate in own}, key=float)
    rows = [[*key, *(own.get(rate, "") for rate in rates)] for key, own in by_rate.items()]
    return _table(("Method", "Score", *(f"Rate {rate}" for rate in rates)), rows)


def defaults() -> str:
    """The best scores of each method, and the best score for each other length."""
    rows, by_count = [], means(stored("defaults"), "trial", "score", "classes")
    for (trial,), own in grouped(stored("defaults"), "trial").items():
        ranked = sorted(means(own, "score").items(), key=lambda pair: -pair[1])
        for (score,), oscr in ranked[: 1 if "epochs" in trial else _SHOWN_SCORES]:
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
    tables = tested_frozen, tested_finetuned, validated, tuning, finetuned_tuning, defaults, confounded, promised
    template = Template(text, undefined=StrictUndefined, keep_trailing_newline=True)
    return template.render({table.__name__: table for table in tables})
