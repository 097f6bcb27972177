"""A model's answer for one image or a batch, and the rule behind every verdict."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

VERDICTS = ("unknown", "unsure", "known")
"""The verdicts on an image that was read. Arrays and ONNX files hold a verdict as its index here."""


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one image.

    Args:
        path: The image's file, or None for an image that was given in memory.
        prediction: The class, or None when the image is rejected, unsure or unreadable.
        known: Whether the verdict is "known".
        closest: The best known class, before any rejection.
        candidates: The three best known classes, the closest one first.
        score: The score that tells known from unknown. It is higher for known images.
        threshold: The least score that the model accepts, or None if it accepts every image.
        error: Why the image could not be read, or None.
        confidence: The probability that `closest` is right if the image is of a known class, where the model has one.
        verdict: "known", "unsure" (accepted, but held back by a cap on errors), "unknown" or "error".
        model_id: The `id` of the model that answered.
        key: What the file held: "sha256:" and 15 digits of its digest. None for an image that was read from no file.
        probabilities: On request: by each class's name, its probability if the image is of a known class.
    """

    path: str | None
    prediction: str | None = None
    known: bool = False
    closest: str | None = None
    candidates: tuple[str, ...] = ()
    score: float | None = None
    threshold: float | None = None
    error: str | None = None
    confidence: float | None = None
    verdict: str = ""
    model_id: str | None = None
    key: str | None = field(default=None, compare=False)
    probabilities: dict[str, float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "candidates", tuple(self.candidates))  # JSON gives a list.
        if not self.verdict:
            object.__setattr__(self, "verdict", "error" if self.error else "known" if self.known else "unknown")


PROBABILITIES = "probabilities"
COLUMNS = tuple(each.name for each in fields(Prediction) if each.name != PROBABILITIES)
"""Those that every file of answers has."""


class BatchPrediction(NamedTuple):
    """The answers for N images, as tensors or as arrays. The fields are the outputs of a portable ONNX file.

    Args:
        labels: N classes where the verdict is "known", and -1 elsewhere.
        scores: N scores, which are higher for known images.
        logits: N x k.
        confidences: N probabilities, or None for a model without a confidence.
        verdicts: N indices into `VERDICTS`.
    """

    labels: Any
    scores: Any
    logits: Any
    confidences: Any
    verdicts: Any

    @property
    def accepted(self) -> Any:
        """Whether each score reaches the threshold."""
        return self.verdicts != VERDICTS.index("unknown")

    @property
    def answered(self) -> Any:
        """Whether each image gets a class."""
        return self.verdicts == VERDICTS.index("known")


def verdicts_at(scores: Any, threshold: Any, is_confident: Any = True) -> Any:
    """The rule behind every verdict, for tensors and arrays alike.

    Args:
        scores: N scores. One below the threshold is "unknown".
        threshold: The least score that is accepted.
        is_confident: N flags, or one for all. An accepted image is "known" if its flag is set, and "unsure" if not.

    Returns:
        N indices into `VERDICTS`. They are floats, which every ONNX runtime can add.
    """
    accepted = scores >= threshold
    return accepted * 1.0 + (accepted & is_confident) * 1.0


def verdict_names(verdicts: Any) -> list[str]:
    """The words for a tensor or an array of indices into `VERDICTS`."""
    return [VERDICTS[int(index)] for index in verdicts.tolist()]


def score_text(score: float) -> str:
    """A score with digits enough for probabilities, whose thresholds crowd just below 1."""
    return f"{score:#.7g}"
