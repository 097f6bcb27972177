"""What the kernel head on the frozen backbone can tell a fit that trains a network."""

import torch

from rcd_mm.features.predictor import Predictor
from rcd_mm.fitting.calibration import fit_scores
from rcd_mm.fitting.head import FittedHead, kernel_estimator, kernel_head_of
from rcd_runtime.data.samples import Partition

_FOLDS = 4
_MIRRORED_A_CLASS = 20
_MOST_TAKEN_FOR_ONE_CLASS = 0.4
"""Under a half, since a backbone that cannot tell left from right gives about half of them to the twin class."""
_LEAST_PHOTOS_TAKEN = 3


def fit_for_comparison(predictor: Predictor, partition: Partition) -> None:
    """Fit a kernel model and its score to just the photos that a network learns from."""
    photos, head = [*partition.training, *partition.background], kernel_head_of(predictor.model)
    head.adopt(FittedHead(predictor, photos, options=head.options).estimator.state_)
    fit_scores(predictor, [predictor.model.decision.score], photos)


def why_not_flip(head: FittedHead, predictor: Predictor) -> str | None:
    """The reason not to train on mirrored photos, or None if they keep their class.

    Each is judged by a head without its fold, since a head that knows a photo often knows its mirror image too.
    """
    table, count, folds = head.table, len(head.classes), head.table.folds(_FOLDS)
    if not folds:
        return "the photos are too few to show that a mirror image keeps its class"
    *steps, packing = predictor.model.pipeline
    mirroring, pairs = [*steps, {"type": "RandomFlip", "prob": 1.0}, packing], []
    for is_asked in folds:
        rows = is_asked.nonzero().flatten()
        labels = table.labels[rows]
        rows = torch.cat([rows[labels == label][: _MIRRORED_A_CLASS // len(folds)] for label in labels.unique()])
        vectors = predictor.cache.vectors([head.kept[row] for row in rows], mirroring)[:, 0]
        estimator = kernel_estimator({}).fit(table.vectors[~is_asked], table.labels[~is_asked])
        pairs.append(torch.stack([table.labels[rows], torch.from_numpy(estimator.predict(vectors))], dim=1))
    asked = torch.cat(pairs)
    photos = asked[:, 0].bincount(minlength=count).tolist()
    mistakes, times = asked[asked[:, 0] != asked[:, 1]].unique(dim=0, return_counts=True)
    for taken, (label, other) in sorted(zip(times.tolist(), mistakes.tolist(), strict=True), reverse=True):
        if taken >= max(min(_LEAST_PHOTOS_TAKEN, max(photos)), _MOST_TAKEN_FOR_ONE_CLASS * photos[label]):
            own, twin = head.classes[label], head.classes[other]
            return f"{taken} of {photos[label]} mirrored photos of {own!r} look like {twin!r}"
    return None
