"""One HTML file, with every picture inside it, that shows what a set of runs found."""

import base64
import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import tier_title, verdict_counts
from rcd_mm.osr.thresholds import accept_range
from rcd_mm.report import plots, sheets
from rcd_mm.report.ranking import RANKED_BY, Row, find_grids, protocol, rank_runs
from rcd_mm.store.results import Example, Run
from rcd_runtime.data.names import counted, portable
from rcd_runtime.images.decoding import load_image
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.outputs import OutputKind, writing_output
from rcd_runtime.utils.progress import log, track
from rcd_runtime.version import __version__

DETAILED_ROWS = 20
"""In the whole report. Each costs a second or two and a quarter of a megabyte."""
THUMBNAIL_SIDE = 128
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


# Version 0.1.0 kept no record of its reports.
REPORT = OutputKind("rcd report", lambda file: b"reported by rcd_mm 0.1.0" in file.read_bytes())


def write_report(
    runs: Sequence[Run], path: str | Path, overwrite: bool = False, left_out: Mapping[str, str] | None = None
) -> None:
    rankings = rank_runs(runs)
    thumbnails: dict[str, str | None] = {}  # Methods tend to fail on the same images, so each is decoded once.
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("rcd_mm.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (confusion_matrix, counted, facts, file_name, find_grids, galleries, picture, rows_to_detail, track)
    templates.globals.update({helper.__name__: helper for helper in helpers}, plots=plots, text=sheets)
    with plots.plot_style():
        page = templates.get_template("report.html.jinja").render(
            rankings=rankings,
            runs=len(runs),
            lone_model=model_and_date(runs[0]) if len(runs) == 1 else None,
            today=date.today().isoformat(),
            warnings=sheets.warnings(runs, left_out or {}),
            version=__version__,
            thumbnails=thumbnails,
            ranked_by=RANKED_BY,
            detailed_rows=max(DETAILED_ROWS // len(rankings), 1),
        )
    if unreadable := [name for name, uri in thumbnails.items() if not uri]:
        log.warning(f"Left out {counted(len(unreadable), 'image')} that could not be read, such as {min(unreadable)}.")
    with writing_output(Path(path), REPORT, overwrite) as partial:
        partial.write_bytes(page.encode())


def rows_to_detail(rows: Sequence[Row], limit: int) -> list[Row]:
    """Choose up to `limit` rows, taking the best row of every method before the second best of any."""
    best_of_method = {row.title: row for row in reversed(rows)}
    chosen = sorted(rows, key=lambda row: best_of_method[row.title] is not row)[:limit]
    return [row for row in rows if row in chosen]


def galleries(run: Run, thumbnails: dict[str, str | None]) -> Iterator[Gallery]:
    """The worst examples of each kind of mistake. Their pictures are added to `thumbnails`."""
    for kind, (title, without_threshold) in GALLERY_TITLES.items():
        if examples := run.examples[kind]:
            thumbnails |= {each.path: _thumbnail(each.path) for each in examples if each.path not in thumbnails}
            pictures = [(each, uri) for each in examples if (uri := thumbnails[each.path])]
            title += f": the worst {len(examples)} of {len(run.predictions.mistakes()[kind]):,}"
            yield Gallery(title if run.threshold else without_threshold, pictures, len(examples) - len(pictures))


def _thumbnail(path: str) -> str | None:
    try:
        image = load_image(path, THUMBNAIL_SIDE)
    except RCDError:
        return None
    image.thumbnail((THUMBNAIL_SIDE * 3 // 2,) * 2)
    image.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return _data_uri("image/jpeg", buffer.getvalue())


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


def model_and_date(run: Run) -> str:
    """Which model a run tested, and when. Results of earlier releases recorded neither."""
    model = run.record.get("model") or f"that of {run.folder}"
    return f"{model}, tested on {run.date}" if run.date else model


def facts(row: Row) -> dict[str, str]:
    run = row.runs[0]
    training = [text for key, text in protocol(run).items() if text and key != "threshold"]
    facts = {
        "Model": model_and_date(run),
        "Shown": f"seed {run.record.get('seed')}, in {run.folder}",
        "Source": row.method.get("source"),
        "Fidelity": row.method.get("fidelity"),
        "Our choices": row.method.get("ours"),
        "Approximations": "; ".join(row.approximations),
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
    if not run.threshold.is_held_out:
        images = counted(run.threshold.images, "training image")
        return f"{run.threshold.value:.4g}, at about {run.threshold.level:g}, from {images} that were left out in turn."
    low, high = accept_range(run.threshold)
    chosen = run.threshold.also_chose
    outcome = "accepts and classifies correctly" if run.threshold.rule == "paper_correct" else "accepts"
    return (
        f"{run.threshold.value:.4g}, by the {run.threshold.rule} rule at {run.threshold.level:g} from "
        f"{counted(run.threshold.images, 'held-out image')}. Nine times in ten, such a threshold {outcome} "
        f"{low:.1%} to {high:.1%} of new known images like those."
    ) + (f" That is approximate, since they also chose the {chosen}." if chosen else "")


def picture(figure: Figure | None) -> str | None:
    return None if figure is None else _data_uri("image/svg+xml", plots.to_svg(figure))


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
