"""A backbone's vectors of some photos, with all that fitting needs to know of those photos."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from rcd_mm.features.predictor import EncodedSample, Predictor, keys_of, labels_of
from rcd_mm.models.backbones.joined import member_columns
from rcd_mm.osr.audit.near_duplicates import find_near_duplicates
from rcd_runtime.data.samples import KEY_DIGITS, Sample
from rcd_runtime.utils.constants import UNKNOWN

NO_GROUP = -1


@dataclass(frozen=True)
class FeatureTable:
    """One row a photo. The label `UNKNOWN` marks a photo of no class."""

    vectors: Tensor
    labels: Tensor
    keys: Tensor
    given_groups: Tensor
    """The user's groups, each by a digest of its name, and `NO_GROUP` for none."""
    groups: Tensor
    """Those groups, joined with the near-duplicates that we found."""

    @classmethod
    def of(cls, predictor: Predictor, samples: Sequence[Sample]) -> "FeatureTable":
        vectors, labels = predictor.vectors(samples, cached=True), labels_of(samples)
        given_groups = torch.tensor([group_key(sample) for sample in samples])
        groups = find_near_duplicates(vectors, labels, grouped_by_members(predictor, vectors, labels, given_groups))
        return cls(vectors, labels, keys_of(samples), given_groups, groups)

    def folds(self, count: int) -> list[Tensor]:
        """For each of up to `count` folds, which rows it asks about. A group stays whole, and classes are spread.

        Negatives are never asked about, and nor is a class that lies in one fold alone.
        """
        from sklearn.model_selection import StratifiedGroupKFold  # It is slow to import, and prediction needs none.

        count = min(count, int(self.labels.unique(return_counts=True)[1].max()), len(self.groups.unique()))
        # A group is known by its least key, which is random but the same wherever the files lie.
        least_keys = self.keys.scatter_reduce(0, self.groups, self.keys, "amin", include_self=False)[self.groups]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            splits = list(StratifiedGroupKFold(count).split(self.keys, self.labels, least_keys)) if count > 1 else []
        rows, is_known = torch.arange(len(self.keys)), self.labels != UNKNOWN
        folds = [
            is_known & torch.isin(rows, torch.tensor(asked)) & torch.isin(self.labels, self.labels[rest])
            for rest, asked in splits
        ]
        return [fold for fold in folds if fold.any()]


def grouped_by_members(predictor: Predictor, vectors: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """The groups, joined with the near-duplicates that any member of a joined backbone finds by itself.

    The other members would hide many of them, and they would still lift each other's scores.
    """
    columns = member_columns(predictor.model.backbone)
    for own in columns if len(columns) > 1 else ():
        groups = find_near_duplicates(vectors[:, own], labels, groups)
    return groups


def group_key(sample: Sample) -> int:
    """A number for the sample's group that is the same in every run, so that an update can add to that group."""
    if isinstance(sample, EncodedSample):
        return sample.group_key
    if not sample.group:
        return NO_GROUP
    return int(hashlib.sha256(sample.group.encode(errors="backslashreplace")).hexdigest()[:KEY_DIGITS], 16)


def encoded(predictor: Predictor, samples: Sequence[Sample]) -> list[EncodedSample]:
    """The samples with their backbone's vectors, through the feature cache."""
    vectors = predictor.vectors(samples, cached=True) if samples else ()
    return [
        with_vector(sample, vector, sample.key(), group_key(sample))
        for sample, vector in zip(samples, vectors, strict=True)
    ]


def with_vector(sample: Sample, vector: Tensor, key: int, group: int) -> EncodedSample:
    known = {each.name: getattr(sample, each.name) for each in fields(Sample)}
    return EncodedSample(**known, vector=vector, stored_key=key, group_key=group)
