"""One HTML file, with every picture inside it, that shows what a set of runs found."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import tier_title, verdict_counts
from rcd_mm.osr.thresholds import accept_range
from rcd_mm.report import plots
from rcd_mm.report.grids import find_grids
from rcd_mm.report.ranking import RANKED_BY, Ranking, Row, counted, protocol, rank_runs
from rcd_mm.report.sheets import (
    EXTRA_DATA_HEADING,
    HOW_TO_READ,
    SEPARATE_TEST_SETS,
    describe_test_set,
    finding,
    notes,
    sheets,
)
from rcd_mm.store.results import Example, Run
from rcd_runtime.data.names import portable
from rcd_runtime.images.decoding import load_image
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.outputs import OutputKind, writing_output
from rcd_runtime.utils.progress import log, track
from rcd_runtime.version import __version__

DETAILED_ROWS = 20
"""In the whole report. Each costs a second or two and a quarter of a megabyte."""
RANKING_PLOT_ROWS = 30
CURVES_COMPARED = 6
THUMBNAIL_SIDE = 128
LISTED_MISTAKES = 100
MOST_CLASSES = 60
"""In a confusion matrix. With more, those in the most mistakes are shown, and the others are added up."""
GALLERY_TITLES = {  # With a threshold, and without one.
    "highest_unknown": ("Unknown images that get a class", "Unknown images with the highest scores"),
    "lowest_known": ("Known images that are rejected", "Known images with the lowest scores"),
    "highest_wrong": ("Known images that get a wrong class", "Known images that get a wrong class"),
}


class MatrixRow(NamedTuple):
    title: str
    counts: list[int]
    right_column: int | None


class ConfusionMatrix(NamedTuple):
    answers: list[str]
    """The titles of the columns: classes, and then any "unsure" and "rejected"."""
    rows: list[MatrixRow]
    """The known classes that have test images, and then each tier of unknown ones."""
    hidden_classes: int
    unsure_column: int | None


class Gallery(NamedTuple):
    title: str
    pictures: list[tuple[Example, str]]
    missing: int


@dataclass(frozen=True)
class Detail:
    """What the report shows in detail of one row, from its first seed."""

    row: Row
    facts: dict[str, str]
    scores_plot: str | None
    losses_plot: str | None
    features_plot: str | None
    galleries: list[Gallery]
    confusions: ConfusionMatrix
    mistakes: list[int]
    """The rows of the known images that get a wrong class."""


@dataclass(frozen=True)
class Section:
    """The part of the report about one test set."""

    ranking: Ranking
    ranking_plot: str | None
    curves_plot: str | None
    heat_maps: list[tuple[str, str | None]]
    details: list[Detail]


class Thumbnails:
    """Small JPEG pictures as data URIs. Methods tend to fail on the same images, so each is decoded once."""

    def __init__(self) -> None:
        self.uris: dict[str, str] = {}
        self.unreadable: set[str] = set()

    def gallery(self, title: str, examples: Sequence[Example]) -> Gallery:
        for example in examples:
            if example.path not in self.uris and example.path not in self.unreadable:
                self._add(example.path)
        pictures = [(example, self.uris[example.path]) for example in examples if example.path in self.uris]
        return Gallery(title, pictures, missing=len(examples) - len(pictures))

    def _add(self, path: str) -> None:
        try:
            image = load_image(path, THUMBNAIL_SIDE)
        except RCDError:
            self.unreadable.add(path)
            return
        image.thumbnail((THUMBNAIL_SIDE * 3 // 2,) * 2)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=75)
        self.uris[path] = _data_uri("image/jpeg", buffer.getvalue())


# Version 0.1.0 kept no record of its reports.
REPORT = OutputKind("rcd report", lambda file: b"reported by rcd_mm 0.1.0" in file.read_bytes())


def write_report(runs: Sequence[Run], path: str | Path, overwrite: bool = False) -> None:
    rankings = rank_runs(runs)
    thumbnails = Thumbnails()
    detailed_rows = max(DETAILED_ROWS // len(rankings), 1)
    with plots.plot_style():
        sections = [_section(ranking, detailed_rows, thumbnails) for ranking in rankings]
    if thumbnails.unreadable:
        log.warning(
            f"Left out {counted(len(thumbnails.unreadable), 'image')} that could not be read, "
            f"such as {min(thumbnails.unreadable)}."
        )

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("rcd_mm.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (counted, describe_test_set, file_name, finding, notes, sheets)
    templates.globals.update({helper.__name__: helper for helper in helpers})
    page = templates.get_template("report.html.jinja").render(
        sections=sections,
        runs=len(runs),
        version=__version__,
        ranked_by=RANKED_BY,
        ranking_plot_rows=RANKING_PLOT_ROWS,
        listed_mistakes=LISTED_MISTAKES,
        extra_data_heading=EXTRA_DATA_HEADING,
        separate_test_sets=SEPARATE_TEST_SETS,
        how_to_read=HOW_TO_READ,
    )
    with writing_output(Path(path), REPORT, overwrite) as partial:
        partial.write_bytes(page.encode())


def _section(ranking: Ranking, detailed_rows: int, thumbnails: Thumbnails) -> Section:
    rows = ranking.all_rows
    compared = len(rows) > 1 and RANKED_BY in rows[0].figures
    return Section(
        ranking=ranking,
        ranking_plot=_picture(plots.ranking_plot(rows[:RANKING_PLOT_ROWS])) if compared else None,
        curves_plot=_picture(plots.best_curves_plot(rows[:CURVES_COMPARED])) if compared else None,
        heat_maps=[(grid.title, _picture(plots.heat_map(grid))) for grid in find_grids(rows)],
        details=[_detail(row, thumbnails) for row in track(_rows_to_detail(rows, detailed_rows), "Plotting")],
    )


def _rows_to_detail(rows: Sequence[Row], limit: int) -> list[Row]:
    """Choose up to `limit` rows, taking the best row of every method before the second best of any."""
    best_of_method = {row.title: row for row in reversed(rows)}
    chosen = sorted(rows, key=lambda row: best_of_method[row.title] is not row)[:limit]
    return [row for row in rows if row in chosen]


def _detail(row: Row, thumbnails: Thumbnails) -> Detail:
    run = row.runs[0]
    mistakes, galleries = run.predictions.mistakes(), []
    for kind, (title, without_threshold) in GALLERY_TITLES.items():
        if shown := run.examples[kind]:
            title += f": the worst {len(shown)} of {len(mistakes[kind]):,}"
            galleries.append(thumbnails.gallery(title if run.threshold else without_threshold, shown))
    return Detail(
        row=row,
        facts=_facts(row),
        scores_plot=_picture(plots.scores_plot(run)),
        losses_plot=_picture(plots.losses_plot(run.losses)),
        features_plot=_picture(plots.features_plot(run.predictions, run.read_embeddings())),
        galleries=galleries,
        confusions=confusion_matrix(run.predictions, run.classes),
        mistakes=mistakes["highest_wrong"].tolist(),
    )


def confusion_matrix(predictions: Predictions, classes: Sequence[str]) -> ConfusionMatrix:
    """Count the answers by true class. An unsure or rejected image counts as that, whatever its closest class."""
    labels, closest, classes = predictions.labels, predictions.closest, list(dict.fromkeys(classes))
    trouble = Counter(name for row in predictions.mistakes()["highest_wrong"] for name in (labels[row], closest[row]))
    chosen = set(sorted(classes, key=lambda name: -trouble[name])[:MOST_CLASSES])
    answers = [name for name in classes if name in chosen]
    place, others = {name: column for column, name in enumerate(answers)}, len(answers)
    answers += ["another class"] if {*classes, *closest} - chosen else []
    verdicts, without_class = predictions.verdicts or [], {}
    for verdict, title, is_shown in (("unsure", "unsure", "unsure" in verdicts), ("unknown", "rejected", verdicts)):
        if is_shown:
            without_class[verdict] = len(answers)
            answers.append(title)

    known: dict[int, MatrixRow] = {}
    unknown = {}
    for tier in predictions.separate_tiers():
        title = "unknown" if tier == ALL_TIERS else f"unknown: {tier_title(tier)}"
        unknown[tier] = MatrixRow(title, [0] * len(answers), without_class.get("unknown"))
    for tier, label, answer, verdict in zip_longest(predictions.tiers, labels, closest, verdicts):
        at = place.get(label, others)
        if tier == KNOWN_TIER and at not in known:
            known[at] = MatrixRow(label if label in place else "other classes", [0] * len(answers), place.get(label))
        row = known[at] if tier == KNOWN_TIER else unknown[tier]
        row.counts[without_class.get(verdict, place.get(answer, others))] += 1
    rows = [*(known[at] for at in sorted(known)), *unknown.values()]
    return ConfusionMatrix(answers, rows, len(classes) - len(place), without_class.get("unsure"))


def file_name(example: Example) -> str:
    return portable(Path(example.path).name)


def _facts(row: Row) -> dict[str, str]:
    run = row.runs[0]
    training = [text for key, text in protocol(run).items() if text and key != "threshold"]
    facts = {
        "Shown": f"seed {run.record.get('seed')}, in {run.folder}",
        "Source": row.method.get("source"),
        "Fidelity": row.method.get("fidelity"),
        "Our choices": row.method.get("ours"),
        "Approximations": "; ".join(run.record.get("approximations", [])),
        "Training": ", ".join([*training, "weights of the last epoch"]),
        "Threshold": _threshold_text(run),
        "Cap on errors": run.error_cap
        and f"{run.error_cap.max_error:g}: unsure below a confidence of {run.error_cap.value:.4f}.",
        "Answers": run.threshold and verdict_counts(run.predictions),
        "Versions": ", ".join(f"{name} {version}" for name, version in run.record.get("versions", {}).items()),
    }
    return {name: str(text) for name, text in facts.items() if text}


def _threshold_text(run: Run) -> str:
    if run.threshold is None:
        return "none was set"
    if not run.threshold.exact:
        images = counted(run.threshold.images, "training image")
        return f"{run.threshold.value:.4g}, at about {run.threshold.level:g}, from {images} that were left out in turn."
    low, high = accept_range(run.threshold)
    outcome = "accepts and classifies correctly" if run.threshold.rule == "paper_correct" else "accepts"
    return (
        f"{run.threshold.value:.4g}, by the {run.threshold.rule} rule at {run.threshold.level:g} from "
        f"{counted(run.threshold.images, 'held-out image')}. Nine times in ten, such a threshold {outcome} "
        f"{low:.1%} to {high:.1%} of new known images like those."
    )


def _picture(figure: Figure | None) -> str | None:
    return None if figure is None else _data_uri("image/svg+xml", plots.to_svg(figure))


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
