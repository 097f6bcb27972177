"""Which classes a run takes for which: its confusion matrix, and the known images that it accepts as another class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import tier_title
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER

MOST_CLASSES = 60
"""With more, those that take part in the most mistakes are shown, and the others are added up."""


class Line(NamedTuple):
    title: str
    counts: list[int]
    right_column: int | None


@dataclass(frozen=True)
class ConfusionMatrix:
    answers: list[str]
    """The titles of the columns. With a threshold, the last one counts the rejected images."""
    lines: list[Line]
    """The known classes that have test images, and then each tier of unknown ones."""
    hidden_classes: int
    has_threshold: bool


class Mistake(NamedTuple):
    id: str
    label: str
    answer: str
    score: float


def wrongly_accepted(predictions: Predictions, threshold: float | None) -> list[Mistake]:
    """The known images that are answered with another class, the highest score first."""
    rows = predictions.known_rows()[~predictions.correct()].tolist()
    found = [
        Mistake(predictions.ids[row], predictions.labels[row], predictions.closest[row], float(predictions.scores[row]))
        for row in rows
    ]
    return sorted(
        (each for each in found if threshold is None or each.score >= threshold), key=lambda each: -each.score
    )


def confusion_matrix(predictions: Predictions, classes: Sequence[str], threshold: float | None) -> ConfusionMatrix:
    """Count the answers by true class. A rejected image counts as rejected, whatever its closest class."""
    classes = list(dict.fromkeys(classes))
    trouble = Counter(name for each in wrongly_accepted(predictions, threshold) for name in (each.label, each.answer))
    chosen = set(sorted(classes, key=lambda name: -trouble[name])[:MOST_CLASSES])
    answers = [name for name in classes if name in chosen]
    place = {name: column for column, name in enumerate(answers)}
    others, hidden = len(answers), len(classes) - len(answers)
    if {*classes, *predictions.closest} - chosen:
        answers.append("another class")
    rejected = None if threshold is None else len(answers)
    answers += [] if rejected is None else ["rejected"]

    known: dict[int, Line] = {}
    unknown = {
        tier: Line("unknown" if tier == ALL_TIERS else f"unknown: {tier_title(tier)}", [0] * len(answers), rejected)
        for tier in predictions.unknown_rows()
        if tier in predictions.tiers
    }
    columns = predictions.tiers, predictions.labels, predictions.closest, predictions.scores.tolist()
    for tier, label, closest, score in zip(*columns, strict=True):
        row = place.get(label, others)
        if tier == KNOWN_TIER and row not in known:
            known[row] = Line(label if label in place else "other classes", [0] * len(answers), place.get(label))
        line = known[row] if tier == KNOWN_TIER else unknown[tier]
        line.counts[-1 if threshold is not None and score < threshold else place.get(closest, others)] += 1
    lines = [*(known[row] for row in sorted(known)), *unknown.values()]
    return ConfusionMatrix(answers, lines, hidden, threshold is not None)
