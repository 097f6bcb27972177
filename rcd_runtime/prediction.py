"""A model's answer for one image, and a stream of such answers as JSON, CSV or a table."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields

from rcd_runtime.utils.tabular import csv_text


@dataclass(frozen=True)
class Prediction:
    path: str | None
    """None for an image that was given in memory."""
    prediction: str | None = None
    """The class, or None when the image is rejected, unsure or unreadable."""
    known: bool = False
    closest: str | None = None
    """The best known class, before any rejection."""
    candidates: tuple[str, ...] = ()
    score: float | None = None
    threshold: float | None = None
    error: str | None = None
    confidence: float | None = None
    """The probability that `closest` is right, if the image is of a known class. None for a model without one."""
    verdict: str = ""
    """One of "known", "unsure" (held back by a cap on errors), "unknown" and "error"."""
    model_id: str | None = None
    """The `id` of the model that answered."""

    def __post_init__(self) -> None:
        if not self.verdict:
            object.__setattr__(self, "verdict", "error" if self.error else "known" if self.known else "unknown")


COLUMNS = tuple(field.name for field in fields(Prediction))


def verdict_of(accepted: bool, answered: bool) -> str:
    """The verdict on an image that was read: whether it passed the threshold, and then any cap on errors."""
    return "known" if answered else "unsure" if accepted else "unknown"


def score_text(score: float) -> str:
    """A score with digits enough for probabilities, whose thresholds crowd just below 1."""
    return f"{score:#.7g}"


def json_lines(predictions: Iterable[Prediction]) -> Iterator[str]:
    yield "["
    for row, prediction in enumerate(predictions):
        yield ("," if row else "") + "\n" + json.dumps(vars(prediction))
    yield "\n]\n"


def csv_lines(predictions: Iterable[Prediction]) -> Iterator[str]:
    yield csv_text(COLUMNS, [])
    for prediction in predictions:
        cells = {**vars(prediction), "candidates": " | ".join(prediction.candidates)}
        yield csv_text(list(cells.values()), [])


def table_lines(predictions: Iterable[Prediction], paths: Sequence[str], classes: Sequence[str]) -> Iterator[str]:
    """Aligned rows. The widths are known beforehand, so each row is ready as soon as it is computed."""
    widths = [max(map(_width, column)) for column in (["path", *paths], ["prediction", *classes])]
    widths += [10, 10, widths[1], 0]

    def line(*cells: object) -> str:
        shown = ["".join(char if char.isprintable() else repr(char)[1:-1] for char in str(cell)) for cell in cells]
        padded = (cell + " " * (width - _width(cell)) for cell, width in zip(shown, widths, strict=False))
        return "  ".join(padded).rstrip() + "\n"

    yield line("path", "prediction", "score", "threshold", "closest", "confidence")
    for each in predictions:
        if each.score is None:
            yield line(each.path, f"Error: {each.error}")
        else:
            threshold = "none" if each.threshold is None else score_text(each.threshold)
            sure = "" if each.confidence is None else f"{each.confidence:.3f}"
            yield line(
                each.path, each.prediction or each.verdict, score_text(each.score), threshold, each.closest, sure
            )


def _width(text: str) -> int:
    """The columns that text takes in a terminal."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # Here, to spare most runs its import.

    return cell_len(text)
