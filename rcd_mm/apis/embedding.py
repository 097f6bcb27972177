"""A model's answers for photos together with its backbone's vectors of them, through the feature cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rcd_mm.apis.model import Model
from rcd_mm.features.cache import cached_digests
from rcd_mm.features.predictor import Predictor
from rcd_runtime.data.check import digest_or_fault
from rcd_runtime.data.photo_rule import rule_of
from rcd_runtime.data.samples import Sample
from rcd_runtime.prediction import Prediction
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import track
from rcd_runtime.utils.threads import prefetched

_VECTORS_AT_ONCE = 1024
_predictors: WeakKeyDictionary[Model, Predictor] = WeakKeyDictionary()


@dataclass(frozen=True)
class Embedded:
    """One row a photo."""

    predictions: list[Prediction]
    vectors: Tensor
    """N x d, with zeros for an unreadable photo."""
    keys: list[int | None]
    """`Sample.key`, and None for an unreadable photo."""


class HashedOnce(Sample):
    """A file that is read for its digest only once, however many steps ask for that."""

    def digest(self) -> str:
        # Before Python 3.12, a cached_property would let only one thread hash at a time.
        if "_digest" not in vars(self):
            vars(self)["_digest"] = super().digest()
        return vars(self)["_digest"]


def as_model(model: Model | str | Path, device: str | None = None) -> Model:
    return model if isinstance(model, Model) else Model(model, device)


def predictor_for(model: Model) -> Predictor:
    """One for each model, since a new one would hash the backbone's weights again."""
    return _predictors.setdefault(model, Predictor(model.classifier))


def embed(model: Model, photos: Sequence[str | Path | HashedOnce]) -> Embedded:
    """Answer for each file. One that the cache knows is hashed, but not decoded."""
    samples = [each if isinstance(each, HashedOnce) else HashedOnce(str(each)) for each in photos]
    paths, decoded_before = [sample.path for sample in samples], cached_digests()

    def key_or_fault(sample: Sample) -> int | RCDError:
        outcome = digest_or_fault(sample, decoded_before, rule=rule_of(model.classifier.pipeline))
        return outcome if isinstance(outcome, RCDError) else sample.key()

    outcomes = list(track(prefetched(key_or_fault, samples), "Checking images", len(samples)))
    rows = [row for row, outcome in enumerate(outcomes) if not isinstance(outcome, RCDError)]
    vectors, answers = torch.zeros(len(samples), model.classifier.head.in_channels), {}
    if rows:
        vectors[rows] = predictor_for(model).vectors([samples[row] for row in rows], cached=True)
        answers = dict(zip(rows, _answers(model, [str(paths[row]) for row in rows], vectors[rows]), strict=True))
    predictions = [
        answers.get(row) or Prediction(str(path), error=str(outcomes[row]), model_id=model.id)
        for row, path in enumerate(paths)
    ]
    return Embedded(predictions, vectors, [None if isinstance(each, RCDError) else each for each in outcomes])


def _answers(model: Model, paths: list[str], vectors: Tensor) -> list[Prediction]:
    classifier = model.classifier
    if classifier.score_needs_images(classifier.decision.score):
        return model.predict(paths)
    predictions: list[Prediction] = []
    for start in range(0, len(paths), _VECTORS_AT_ONCE):
        rows = slice(start, start + _VECTORS_AT_ONCE)
        batch = model.predict_batch(classifier.data_preprocessor.cast_data(vectors[rows]))
        predictions += model.predictions(batch, paths[rows])
    return predictions
