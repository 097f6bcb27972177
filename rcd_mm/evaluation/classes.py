"""How each class of a test set fares under the model's verdicts, the worst class first."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from rcd_mm.evaluation.predictions import Predictions
from rcd_runtime.utils.constants import KNOWN_TIER


@dataclass(frozen=True, eq=False)
class ClassResult:
    """One true class in one tier."""

    name: str
    tier: str
    images: int
    mistakes: dict[str, list[int]]
    """Its rows in each kind of `Predictions.mistakes` that it has, the worst first."""
    taken_for: Counter[str]
    """The classes that its images wrongly get."""
    unsure: int
    mean_score: float

    @property
    def is_known(self) -> bool:
        return self.tier == KNOWN_TIER

    @property
    def failed_rows(self) -> list[int]:
        """For a known class, the images that do not get it. For an unknown one, those that get any class."""
        return [row for rows in self.mistakes.values() for row in rows]

    @property
    def failure_rate(self) -> float:
        return sum(map(len, self.mistakes.values())) / self.images


def class_results(predictions: Predictions) -> tuple[list[ClassResult], list[ClassResult]]:
    """The known and the unknown classes, each by falling `failure_rate`.

    Of two with one rate, that with more failures comes first, and then that whose scores are on the wrong side. So
    without a threshold, when every unknown image gets a class, the scores alone order the unknown classes.
    """
    mistakes: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for kind, rows in predictions.mistakes().items():
        if predictions.verdicts or kind != "lowest_known":
            for row in rows.tolist():
                mistakes[predictions.tiers[row], predictions.labels[row]][kind].append(row)
    unsure, results = predictions.have_verdict("unsure"), []
    for (tier, name), members in predictions.rows_by_class().items():
        own = dict(mistakes[tier, name])
        misnamed = own.get("highest_wrong" if tier == KNOWN_TIER else "highest_unknown", [])
        taken_for = Counter(predictions.closest[row] for row in misnamed)
        mean_score = float(predictions.scores[members].mean())
        results.append(ClassResult(name, tier, len(members), own, taken_for, int(unsure[members].sum()), mean_score))

    def badness(each: ClassResult) -> tuple[float, ...]:
        failures = len(each.failed_rows) if predictions.verdicts else 0
        return each.failure_rate, failures, -each.mean_score if each.is_known else each.mean_score

    results.sort(key=badness, reverse=True)
    return [each for each in results if each.is_known], [each for each in results if not each.is_known]
