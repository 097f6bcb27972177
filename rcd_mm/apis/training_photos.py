"""A saved model's training photos: their stored features and, if the user names the data, their files."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from rcd_mm.apis.embedding import predictor_for
from rcd_mm.apis.model import Model
from rcd_mm.features.stored import StoredFeatures
from rcd_mm.features.table import FeatureTable
from rcd_mm.fitting.photos import list_with_warnings, readable
from rcd_mm.osr.kernel import unit_rows
from rcd_runtime.data.catalogue import TEST, TRAIN
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data
from rcd_runtime.data.samples import Sample
from rcd_runtime.data.selection import Selection
from rcd_runtime.images.decoding import ImageSource
from rcd_runtime.utils.constants import UNKNOWN, UNKNOWN_NAME
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log, track
from rcd_runtime.utils.threads import prefetched


@dataclass(frozen=True)
class Neighbour:
    """A training photo that resembles another photo."""

    label: str
    """Its class, or "unknown" for junk."""
    similarity: float
    """The cosine of their features: 1 for the same picture."""
    key: int
    path: str | None
    """None unless the given training data holds a file with its digest."""
    image: ImageSource | None = field(default=None, repr=False, compare=False)
    """The photo as the training data gives it, which may be a box in the file or an image in memory."""


class TrainingPhotos:
    """What a model was trained on. `train` is its data, whose files are matched by digest, so they may have moved."""

    def __init__(self, model: Model, train: Data | None = None, columns: Columns = None) -> None:
        self.model, self._catalogue = model, None if train is None else list_with_warnings(train, columns)

    @cached_property
    def _given(self) -> dict[int, tuple[Sample, str]]:
        """By its key, each sample of `train` with its part. Of copies, the one in `train/` counts."""
        if self._catalogue is None:
            return {}
        selection = Selection(self._catalogue, classes=self.model.classes)

        def key_of(sample: Sample) -> int | None:
            try:
                return sample.key()
            except RCDError:
                return None

        entries = sorted(self._catalogue.entries, key=lambda entry: (entry.part == TRAIN, entry.part != TEST))
        samples = list(map(selection.sample, entries))
        keys = track(prefetched(key_of, samples), "Matching the training photos", len(samples))
        given = {key: (sample, entry.part) for key, sample, entry in zip(keys, samples, entries, strict=True) if key}
        trained_on = self.model.classifier.provenance.training_images
        if trained_on is not None and given.keys().isdisjoint(trained_on.tolist()):
            log.warning(
                f"{self._catalogue.source} holds none of the photos that the model was trained on. They are matched by "
                "digest, so a resized or edited copy does not count."
            )
        return given

    @cached_property
    def paths(self) -> dict[int, str]:
        """The files of `train`, by their keys."""
        return {key: sample.path for key, (sample, _) in self._given.items() if sample.path}

    @cached_property
    def table(self) -> FeatureTable | None:
        """The stored features, or else those of the training photos in `train`, or None."""
        if stored := StoredFeatures.read(self.model.folder, self.model.description):
            return stored.table
        recorded = self.model.classifier.provenance.training_images
        if recorded is None:
            samples = [sample for sample, part in self._given.values() if part == TRAIN]
        else:
            samples = [self._given[key][0] for key in recorded.unique().tolist() if key in self._given]
        samples = readable([sample for sample in samples if sample.label != UNKNOWN], self.model.classifier.pipeline)
        return FeatureTable.of(predictor_for(self.model), samples) if samples else None

    def nearest(self, vector: Tensor, count: int = 5) -> list[Neighbour]:
        """The photos that are most like this vector of the backbone, the nearest first. Empty without features."""
        if (table := self.table) is None:
            return []
        cosines = unit_rows(table.vectors) @ unit_rows(torch.as_tensor(vector).cpu().reshape(1, -1))[0]
        values, rows = cosines.clamp(-1, 1).topk(min(count, len(cosines)))
        return list(map(self._neighbour, table.labels[rows].tolist(), values.tolist(), table.keys[rows].tolist()))

    def _neighbour(self, label: int, cosine: float, key: int) -> Neighbour:
        name = UNKNOWN_NAME if label == UNKNOWN else self.model.classes[label]
        image = self._given[key][0].source if key in self._given else None
        return Neighbour(name, cosine, key, self.paths.get(key), image)
