"""Gathering a model's answers for known photos that it has not seen: held-out ones, or its own in folds."""

from collections.abc import Sequence
from functools import partial

import torch

from rcd_mm.features.predictor import Predictor, keys_of, labels_of
from rcd_mm.features.table import FeatureTable, numbered_groups
from rcd_mm.models.heads.kernel import KernelHead
from rcd_mm.osr.answers import Answers
from rcd_mm.osr.decision import CalibrationScores
from rcd_mm.osr.kernel import fit_kernel
from rcd_mm.osr.outputs import LinearLayer, Outputs
from rcd_mm.osr.scores import FitData, Score
from rcd_mm.osr.scores.base import build_score
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log, track

FOLDS = 5


def fit_score(predictor: Predictor, score: Score, training: Sequence[Sample], seed: int = 0) -> None:
    score.fit(score_inputs(predictor, training if score.needs_training_images else [], seed))


def score_inputs(predictor: Predictor, training: Sequence[Sample], seed: int = 0) -> FitData:
    """What scores are fitted on. With no samples it serves those that need only the last layer."""
    model, labels = predictor.model, labels_of(training)
    outputs = predictor.outputs(training) if training else Outputs(torch.zeros(0, 0), torch.zeros(0, 0))
    known, layer = labels != UNKNOWN, model.head.last_layer()
    return FitData(
        Outputs(outputs.features[known], outputs.logits[known]),
        labels[known],
        model.classes,
        layer and LinearLayer(*(part.detach().cpu() for part in layer)),
        outlier_features=None if known.all() else outputs.features[~known],
        seed=seed,
        probe=partial(predictor.probe, training),
    )


def held_out_evidence(
    predictor: Predictor, scores: Sequence[Score], samples: Sequence[Sample]
) -> dict[str, CalibrationScores]:
    """By the name of each fitted score, the answers for photos that fitted neither it nor the network."""
    if predictor.model.frozen_backbone:
        groups = FeatureTable.of(predictor, samples).groups
    else:  # A trained backbone draws each class together, so its vectors no longer tell look-alikes.
        named = numbered_groups(samples)
        groups = torch.where(named >= 0, named, len(samples) + torch.arange(len(samples)))
    keys, labels = keys_of(samples), labels_of(samples)
    answers = predictor.answers(samples, scores)
    return {name: CalibrationScores.from_answers(each, keys, labels, groups) for name, each in answers.items()}


def folded_evidence(
    predictor: Predictor,
    scores: Sequence[Score],
    training: Sequence[Sample],
    seed: int = 0,
    skip_failures: bool = False,
) -> dict[str, CalibrationScores]:
    """By the name of each score, the answers for a kernel model's own photos, each from a fit without its fold.

    The head and a copy of each score are fitted again for every fold. The model ends as it was. With
    `skip_failures`, a score that cannot be fitted in some fold is left out of the result.
    """
    head, table = predictor.model.head, FeatureTable.of(predictor, training)
    assert isinstance(head, KernelHead)
    whole, folds = head.solution(), table.folds(FOLDS)
    rows: list[torch.Tensor] = []
    parts: list[dict[str, Answers]] = []
    try:
        for fold in track(range(FOLDS), "Fitting in folds"):
            # A class that lies in one fold alone stays in training, and gives no evidence.
            is_held = (
                (folds == fold) & (table.labels != UNKNOWN) & torch.isin(table.labels, table.labels[folds != fold])
            )
            if not is_held.any():
                continue
            rest, held = ([training[row] for row in each.nonzero().flatten().tolist()] for each in (~is_held, is_held))
            kernel = fit_kernel(table.vectors[~is_held], table.labels[~is_held], head.num_classes, None, head.settings)
            head.adopt(kernel.state)
            copies = [build_score(score.spec()) for score in scores]
            data = score_inputs(predictor, rest if any(each.needs_training_images for each in copies) else [], seed)
            for copy in copies:
                try:
                    copy.fit(data)
                except RCDError as error:
                    if not skip_failures:
                        raise
                    log.warning(f"The score {copy.name} gets no threshold, since a fold has too few photos: {error}")
                    scores = [score for score in scores if score.name != copy.name]
            rows.append(is_held.nonzero().flatten())
            parts.append(predictor.answers(held, [copy for copy in copies if copy.ready]))
    finally:
        head.adopt(whole)
    if not parts:
        return {score.name: CalibrationScores() for score in scores}
    columns = [column[torch.cat(rows)] for column in (table.keys, table.labels, table.groups)]
    return {
        name: CalibrationScores.from_answers(Answers.joined([part[name] for part in parts]), *columns)
        for name in parts[-1]
    }
