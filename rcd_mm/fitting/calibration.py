"""From evidence to a decision: the threshold, the confidence and the cap on errors."""

from dataclasses import dataclass, replace

import numpy as np

from rcd_mm.features.predictor import Predictor, keys_of
from rcd_mm.fitting.evidence import fit_score, folded_evidence, held_out_evidence
from rcd_mm.fitting.survey import HeadFit
from rcd_mm.osr.confidence import fit_temperature
from rcd_mm.osr.decision import CalibrationScores, Confidence, Decision
from rcd_mm.osr.error_cap import fit_error_cap, photos_needed
from rcd_mm.osr.scores import Score
from rcd_mm.osr.thresholds import fit_threshold
from rcd_runtime.data.samples import Partition
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.levels import highest_level, images_needed
from rcd_runtime.utils.progress import log

DEFAULT_ACCEPT = 0.95


@dataclass(frozen=True)
class CalibrationTargets:
    """What the user asks of the decision."""

    accept: float | None = None
    """The share of known images to accept. None is `usual`, or as near to it as the photos allow."""
    rule: str = "conformal"
    max_error: float | None = None
    usual: float = DEFAULT_ACCEPT

    def level(self, images: int) -> float:
        """The level to use. A usual one that these images cannot promise is lowered; a stated one is refused."""
        if self.accept is not None:
            fit_threshold(range(images), self.accept, self.rule, correct=[True] * images)
            return self.accept
        return highest_level(images) if self.rule == "conformal" and images < images_needed(self.usual) else self.usual

    def check(self, images: int) -> None:
        """Refuse now what this many photos could never support, before any work is spent on them."""
        self.level(images)
        if self.max_error is not None and images < (needed := photos_needed(self.max_error)):
            raise RCDError(
                f"A cap of {self.max_error:g} on wrong answers needs at least {needed} photos of known classes as "
                f"evidence, and more if any is wrong or rejected; got {images}. Add photos, or raise the cap."
            )

    def is_possible(self, images: int) -> bool:
        try:
            self.check(images)
        except RCDError:
            return False
        return True


def calibrate_trained(
    predictor: Predictor,
    partition: Partition,
    promise: CalibrationTargets,
    seed: int = 0,
    head_fit: HeadFit | None = None,
) -> None:
    """Give a model that has just been trained on `partition` its decision. `head_fit` is that of a kernel head.

    Held-out photos set the threshold if there are any. Otherwise a kernel head's own photos do, by leaving groups out.
    """
    model, training = predictor.model, [*partition.training, *partition.background]
    score, confidence = model.decision.score, None
    fit_score(predictor, score, training, seed)
    if partition.held_out:
        evidence = held_out_evidence(predictor, [score], partition.held_out)[score.name]
        # A temperature from the training photos leaves the held-out ones free to cap the errors exactly.
        if head_fit and promise.max_error is not None and len(own := head_fit.evidence()):
            confidence = _confidence(own, from_evidence=False)
    elif head_fit and score.needs_head_score:
        evidence = head_fit.evidence()
    elif head_fit:
        evidence = folded_evidence(predictor, [score], training, seed)[score.name]
    else:
        evidence = CalibrationScores()
    if len(evidence) or head_fit:
        model.decision = decide(score, evidence, promise, bool(partition.held_out), confidence)
    else:
        model.decision = Decision(score)
    model.provenance = replace(model.provenance, training_images=keys_of(partition.training))
    if head_fit:
        scores, labels = head_fit.kernel.class_left_out(), head_fit.table.labels
        model.provenance = replace(model.provenance, absent_scores=scores.float(), absent_labels=labels)


def decide(
    score: Score,
    evidence: CalibrationScores,
    promise: CalibrationTargets,
    exact: bool,
    confidence: Confidence | None = None,
) -> Decision:
    """The decision that this evidence supports. Without evidence, it accepts everything.

    Args:
        exact: Whether the photos of the evidence fitted nothing of the model.
        confidence: One to keep. By default it is fitted to the evidence.
    """
    promise.check(len(evidence))
    if evidence.held_out_scores is None or not len(evidence):
        return Decision(score)
    level, labelled = promise.level(len(evidence)), evidence.labelled()
    if promise.accept is None and level < promise.usual:
        log.warning(
            f"Only {len(evidence)} images {'are held out' if exact else 'give evidence'}, so the threshold promises to "
            f"accept {level:.0%} of known images. {promise.usual * 100:g}% needs {images_needed(promise.usual)}."
        )
    correct = None if labelled is None else (labelled[0].closest == labelled[1]).numpy()
    threshold = replace(fit_threshold(evidence.held_out_scores.numpy(), level, promise.rule, correct), exact=exact)
    decision = Decision(score, threshold, evidence, confidence or _confidence(evidence, from_evidence=True))
    if promise.max_error is None:
        return decision
    if labelled is None or decision.confidence is None:
        raise RCDError("This model's evidence has no labels, so a cap on errors needs DATA: photos of its classes.")
    answers, _, groups = labelled
    batch = decision.apply(answers.scores, answers.best_logits)
    accepted, confidences = batch.accepted, batch.confidences
    is_exact = exact and not decision.confidence.from_evidence
    cap = fit_error_cap(np.asarray(confidences), np.asarray(correct), accepted, groups, promise.max_error, is_exact)
    return replace(decision, error_cap=cap)


def _confidence(evidence: CalibrationScores, from_evidence: bool) -> Confidence | None:
    labelled = evidence.labelled()
    return None if labelled is None else Confidence(fit_temperature(*labelled[:2]), from_evidence)
