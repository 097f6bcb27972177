"""The default model's head as a scikit-learn estimator. Arrays go in; it knows no file, config or network."""

from collections.abc import Container, Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from rcd_mm.osr.answers import Answers
from rcd_mm.osr.audit.findings import Finding, audit
from rcd_mm.osr.audit.near_duplicates import find_near_duplicates
from rcd_mm.osr.calibration import decide, fit_confidence
from rcd_mm.osr.decision import CalibrationScores, CalibrationTargets, Confidence, Decision
from rcd_mm.osr.kernel import DEFAULT_SETTINGS, KernelSettings, KernelSolution, has_held_out_score, kernel_outputs
from rcd_mm.osr.options import real_option
from rcd_mm.osr.scores.logits import HeadScore
from rcd_runtime.predict.probabilities import class_probabilities
from rcd_runtime.utils.constants import UNKNOWN, UNKNOWN_NAME
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log

_STRICT_QUANTILE = 0.01
"""A blank must score under this quantile of the known rows' scores, which is the threshold of a high level."""
_USUAL_QUANTILE = 0.05
_MOST_SCORE_LOST = 0.1
"""A class whose mean score falls by more looks blank itself, and would be rejected with the blanks."""
_PREDICTED_AT_ONCE = 4096


class _Rows(NamedTuple):
    vectors: Tensor
    labels: Tensor
    groups: Tensor

    @classmethod
    def grouped(cls, vectors: Tensor, labels: Tensor, given_groups: Tensor) -> "_Rows":
        return cls(vectors, labels, find_near_duplicates(vectors, labels, given_groups))

    def has_held_out_score(self) -> Tensor:
        return has_held_out_score(self.labels, self.groups)


class _Solution:
    """The kernel head on some rows, with what each is answered once its group is left out."""

    def __init__(self, rows: _Rows, kernel: KernelSolution) -> None:
        self.rows, self.kernel = rows, kernel

    @cached_property
    def answers(self) -> Answers:
        return self.kernel.left_out()

    @cached_property
    def findings(self) -> list[Finding]:
        return audit(*self.rows, self.answers)

    def rejects(self, vectors: Tensor, quantile: float) -> bool:
        known_scores = self.answers.scores[self.rows.has_held_out_score()]
        return bool(kernel_outputs(self.kernel.state, vectors)[1].max() < known_scores.quantile(quantile))

    def spares_every_class_of(self, earlier: "_Solution") -> bool:
        known = (earlier.rows.labels != UNKNOWN).nonzero().flatten()
        labels, lost = earlier.rows.labels[known], earlier.answers.scores[known] - self.answers.scores[known]
        return bool((labels.bincount(lost) <= _MOST_SCORE_LOST * labels.bincount()).all())


class KernelClassifier(ClassifierMixin, BaseEstimator):
    """A classifier of embeddings that can answer "unknown". It is the head that `rcd fit` puts on a backbone.

    It is a Gaussian process on the embeddings scaled to unit length, so it suits those whose cosine is meaningful.
    No rows are held out: each row is scored as if it and its near-duplicates had been left out, and those scores set
    the threshold.

    Args:
        accept: The share of known rows to accept. "auto" is 0.95, or as near to it as the number of rows allows.
            None sets no threshold, so that every row gets a class.
        max_error: A cap on the share of wrong answers for known rows. Rows of too little confidence are then also
            answered with `unknown_label`.
        drop_outliers: Whether to leave out training rows that plainly belong to no class.
        unknown_label: What `predict` answers for a rejected row, and what marks a row of no class in `y`.
            By default it is "unknown" if the labels are text, and -1 if they are numbers.
        noise: The variance that is added to the kernel's diagonal.
        width: The kernel's width, as a factor on the mean cosine distance between known rows.
        variance_weight: How much of the predictive variance the score subtracts from the largest logit.
        balance: How strongly the logits of rare classes are lifted, so that they are accepted too. 0 lifts none.
        name_weight: How much the `text_vectors` of `fit` add to the logits. By default the training rows choose.

    Attributes:
        classes_: The known classes, in the order of `predict_proba`'s columns.
        threshold_: The least score that is accepted, or None.
        findings_: The training rows that deserve a second look, the most suspect first.
        kept_rows_: The training rows that were not left out as outliers.
        groups_: The group of each kept row, after near-duplicates have been joined.
        calibration_: The leave-out answers that set the threshold. A row's number stands for its photo.
        name_weight_: The weight that the text vectors were given, which is 0 if they do not help.
        state_: The tensors that prediction needs.

    >>> rng, y = np.random.default_rng(0), np.repeat(["cat", "dog"], 50)
    >>> cat, dog, fox = 3 * rng.normal(size=(3, 32))
    >>> X = np.where(y[:, None] == "cat", cat, dog) + rng.normal(size=(100, 32))
    >>> KernelClassifier().fit(X, y).predict([cat, dog, fox]).tolist()
    ['cat', 'dog', 'unknown']
    """

    def __init__(
        self,
        accept: float | str | None = "auto",
        max_error: float | None = None,
        drop_outliers: bool = True,
        unknown_label: Any = None,
        noise: float = DEFAULT_SETTINGS.noise,
        width: float = DEFAULT_SETTINGS.width,
        variance_weight: float = DEFAULT_SETTINGS.variance_weight,
        balance: float = DEFAULT_SETTINGS.balance,
        name_weight: float | None = None,
    ) -> None:
        self.accept = accept
        self.max_error = max_error
        self.drop_outliers = drop_outliers
        self.unknown_label = unknown_label
        self.noise = noise
        self.width = width
        self.variance_weight = variance_weight
        self.balance = balance
        self.name_weight = name_weight

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        blanks: ArrayLike | None = None,
        always_keep: Container[int] = (),
        text_vectors: Mapping[Any, ArrayLike] | None = None,
    ) -> "KernelClassifier":
        """Fit the head and set its threshold.

        Args:
            X: N x d embeddings.
            y: N labels. Rows with `unknown_label` are negatives, which teach the head what to reject.
            groups: N names or numbers. Rows of one group, such as the photos of one object, are left out together.
                None, NaN, an empty name and a negative number mean no group.
            blanks: Embeddings of blank and noise images. They become negatives only if the head would accept one.
            always_keep: The numbers of rows that are never left out as outliers.
            text_vectors: By label, the embedding of each class's name, from an image and text model. Its product with
                a row of length 1 must be their cosine. A class may have none.
        """
        X, names = validate_data(self, X, y, dtype=np.float32, ensure_all_finite=False)
        check_classification_targets(names)
        vectors, labels, given_groups = torch.tensor(X), self._number_classes(names), _number_groups(groups, len(names))
        targets = self._targets()

        self._text_vectors = self._stacked(text_vectors) if text_vectors else None
        self._settings = self._checked_settings()
        self._audited = solution = self._solve(_Rows.grouped(vectors, labels, given_groups))
        self.name_weight_ = solution.kernel.name_weight
        self._settings = replace(self._settings, name_weight=self.name_weight_)
        is_kept = torch.ones_like(labels, dtype=torch.bool)
        if self.drop_outliers:
            outliers = [each.row for each in self.findings_ if each.is_clear_outlier and each.row not in always_keep]
            is_kept[outliers] = False
        if not is_kept.all():
            solution = self._solve(_Rows.grouped(vectors[is_kept], labels[is_kept], given_groups[is_kept]))
        self.kept_rows_, self.groups_ = is_kept.nonzero().flatten().numpy(), solution.rows.groups.numpy()
        if blanks is not None and solution.rows.has_held_out_score().any():
            solution = self._rejecting(torch.as_tensor(blanks, dtype=torch.float32), solution)
        self._solution, self.state_, self._decision = solution, solution.kernel.state, Decision(HeadScore())
        if targets:
            self._decision = decide(HeadScore(), self.calibration_, targets, exact=False)
        self.threshold_ = self._decision.threshold_value
        return self

    @property
    def findings_(self) -> list[Finding]:
        return self._audited.findings

    @property
    def calibration_(self) -> CalibrationScores:
        rows = self._solution.rows
        scored = rows.has_held_out_score().nonzero().flatten()
        photos = torch.from_numpy(self.kept_rows_)[scored], rows.labels[scored], rows.groups[scored]
        known = CalibrationScores.from_answers(self._solution.answers.take(scored), *photos)
        negatives = (rows.labels[: len(self.kept_rows_)] == UNKNOWN).nonzero().flatten()  # Any blanks come after them.
        if not len(negatives):
            return known
        return replace(
            known,
            unknown_scores=self._solution.answers.scores[negatives],
            unknown_scores_alone=self._solution.kernel.left_out(alone=negatives).scores,
            unknown_groups=rows.groups[negatives],
        )

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Each row's class, or `unknown_label`.

        Args:
            X: N x d embeddings.
        """
        logits, scores = self._outputs(X)
        return self._answers[self._decision.apply(scores, logits).labels.numpy()]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """N x k: each class's probability, given that the row is of a known class. `score_samples` tells if it is.

        Args:
            X: N x d embeddings.
        """
        logits, scores = self._outputs(X)
        confidence = self._decision.confidence or fit_confidence(self.calibration_) or Confidence(1.0, False)
        confidences = replace(self._decision, confidence=confidence).apply(scores, logits).confidences
        return class_probabilities(logits.numpy(), confidences.numpy(), confidence.temperature)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Each row's score, which is higher for known classes. A row below `threshold_` is rejected.

        Args:
            X: N x d embeddings.
        """
        return self._outputs(X)[1].numpy()

    def class_left_out_scores(self) -> np.ndarray:
        """What each kept row would score had its whole class been unknown, or NaN where that was not computed."""
        check_is_fitted(self)
        return self._solution.kernel.class_left_out()[: len(self.kept_rows_)].numpy()

    def _outputs(self, X: ArrayLike) -> tuple[Tensor, Tensor]:
        check_is_fitted(self)
        chunks = torch.tensor(validate_data(self, X, dtype=np.float32, reset=False)).split(_PREDICTED_AT_ONCE)
        logits, scores = map(torch.cat, zip(*(kernel_outputs(self.state_, chunk) for chunk in chunks), strict=True))
        return logits, scores.double()

    def _targets(self) -> CalibrationTargets | None:
        if self.accept is None and self.max_error is not None:
            raise RCDError("A cap on errors needs a threshold, so accept cannot be None.")
        level = None if self.accept in ("auto", None) else real_option("accept", self.accept)
        return None if self.accept is None else CalibrationTargets().changed(level, self.max_error)

    def _number_classes(self, y: np.ndarray) -> Tensor:
        names, numbers = np.unique(y, return_inverse=True)
        is_text, unknown = isinstance(names[0], str), self.unknown_label
        if unknown is None:
            unknown = UNKNOWN_NAME if is_text else UNKNOWN
        is_known = np.array([_folded(name) != _folded(unknown) for name in names])
        self.classes_ = names[is_known]
        # The label -1 takes the last answer.
        dtype = None if isinstance(unknown, str) == is_text else object
        self._answers = np.array([*self.classes_.tolist(), unknown], dtype)
        return torch.from_numpy(np.where(is_known, is_known.cumsum() - 1, UNKNOWN)[numbers])

    def _stacked(self, text_vectors: Mapping[Any, ArrayLike]) -> Tensor:
        width = self.n_features_in_
        rows = [np.asarray(text_vectors.get(name, np.zeros(width)), np.float32) for name in self.classes_.tolist()]
        if not text_vectors.keys() & self.classes_.tolist():
            raise RCDError("No key of text_vectors is the label of a class.")
        if any(row.shape != (width,) or not np.isfinite(row).all() for row in rows):
            raise RCDError(f"Each text vector must be {width} finite numbers, like a row of X.")
        return torch.from_numpy(np.stack(rows))

    def _checked_settings(self) -> KernelSettings:
        return KernelSettings(
            noise=real_option("noise", self.noise, positive=True),
            width=real_option("width", self.width, positive=True),
            variance_weight=real_option("variance_weight", self.variance_weight),
            balance=real_option("balance", self.balance),
            name_weight=None if self.name_weight is None else real_option("name_weight", self.name_weight),
        )

    def _solve(self, rows: _Rows, repelled: Tensor | None = None) -> _Solution:
        (vectors, labels, groups), classes = rows, len(self.classes_)
        kernel = KernelSolution(vectors, labels, classes, groups, self._settings, repelled, self._text_vectors)
        return _Solution(rows, kernel)

    def _rejecting(self, blanks: Tensor, plain: _Solution) -> _Solution:
        """The solution, or if it would accept a blank, one that has learnt the blanks as negatives.

        Where classes are hard to tell apart, the threshold lies near the negatives' target of 0. They then get -1.
        """
        if plain.rejects(blanks, _STRICT_QUANTILE):
            return plain
        no_class = torch.full((len(blanks),), UNKNOWN)
        added = _Rows.grouped(blanks, no_class, no_class)
        added = added._replace(groups=added.groups + plain.rows.groups.max() + 1)
        best, rows = plain, _Rows(*map(torch.cat, zip(plain.rows, added, strict=True)))
        for repelled in (None, torch.arange(len(rows.labels)) >= len(plain.rows.labels)):
            taught = self._solve(rows, repelled)
            if not taught.spares_every_class_of(plain):
                break
            best = taught
            if best.rejects(blanks, _STRICT_QUANTILE):
                return best
        if not best.rejects(blanks, _USUAL_QUANTILE):
            log.warning("This model may accept a blank or a noise image, since some training photos look like one.")
        return best


def _folded(label: Any) -> Any:
    return label.casefold() if isinstance(label, str) else label


def _number_groups(groups: ArrayLike | None, rows: int) -> Tensor:
    """Each row's group by number, and -1 for none."""
    names = [None] * rows if groups is None else column_or_1d(np.asarray(groups, dtype=object)).tolist()
    numbers: dict[Any, int] = {}
    is_named = (name not in (None, "") and (not isinstance(name, Real) or float(name) >= 0) for name in names)
    return torch.tensor(
        [numbers.setdefault(name, len(numbers)) if named else -1 for name, named in zip(names, is_named, strict=True)]
    )
