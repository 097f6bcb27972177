"""A backbone's vectors of some photos, with all that fitting needs to know of those photos."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import safetensors.torch
import torch
from torch import Tensor

from rcd_mm.features.predictor import EncodedSample, Predictor, keys_of, labels_of
from rcd_mm.osr.audit.near_duplicates import find_near_duplicates
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.constants import UNKNOWN

NO_GROUP = -1
_KEY_DIGITS = 15


@dataclass(frozen=True)
class FeatureTable:
    """One row a photo. The label `UNKNOWN` marks a photo of no class."""

    vectors: Tensor
    labels: Tensor
    keys: Tensor
    given_groups: Tensor
    """The user's groups, each by a digest of its name, and `NO_GROUP` for none."""
    groups: Tensor
    """Those groups, joined with the look-alikes that we found."""

    @classmethod
    def of(cls, predictor: Predictor, samples: Sequence[Sample]) -> "FeatureTable":
        vectors = predictor.vectors(samples, cached=True)
        given_groups = torch.tensor([group_key(sample) for sample in samples])
        return cls._grouped(vectors, labels_of(samples), keys_of(samples), given_groups)

    @classmethod
    def _grouped(cls, vectors: Tensor, labels: Tensor, keys: Tensor, given_groups: Tensor) -> "FeatureTable":
        return cls(vectors, labels, keys, given_groups, find_near_duplicates(vectors, labels, given_groups))

    def take(self, rows: Tensor) -> "FeatureTable":
        """The table of these rows alone, whose look-alikes are found afresh."""
        return self._grouped(self.vectors[rows], self.labels[rows], self.keys[rows], self.given_groups[rows])

    def joined(self, other: "FeatureTable") -> "FeatureTable":
        """Both tables' rows. Their groups stay apart."""
        offset = int(self.groups.max()) + 1
        ungrouped = torch.full_like(other.given_groups, NO_GROUP)
        other = replace(other, groups=other.groups + offset, given_groups=ungrouped)
        return FeatureTable(*map(torch.cat, zip(vars(self).values(), vars(other).values(), strict=True)))

    def has_held_out_score(self) -> Tensor:
        """Which rows are known photos whose class is still there once their group is left out."""
        pairs = torch.stack([self.labels, self.groups], dim=1).unique(dim=0)
        classes, group_counts = pairs[:, 0].unique(return_counts=True)
        return torch.isin(self.labels, classes[(group_counts > 1) & (classes != UNKNOWN)])

    def folds(self, count: int) -> Tensor:
        """A fold for each row. A group stays whole, and each class's groups are dealt out in turn."""
        groups, labels = self.groups.tolist(), self.labels.tolist()
        fold_of_group: dict[int, int] = {}
        next_fold: dict[int, int] = {}
        # In the order of the keys, which is random but the same wherever the files lie.
        for row in self.keys.argsort(stable=True).tolist():
            if groups[row] not in fold_of_group:
                fold = fold_of_group[groups[row]] = next_fold.get(labels[row], labels[row] // count) % count
                next_fold[labels[row]] = fold + 1
        return torch.tensor([fold_of_group[group] for group in groups])

    def to_bytes(self, **more: Tensor) -> bytes:
        return safetensors.torch.save({name: column.contiguous() for name, column in (vars(self) | more).items()})


def group_key(sample: Sample) -> int:
    """A number for the sample's group that is the same in every run, so that an update can add to that group."""
    if isinstance(sample, EncodedSample):
        return sample.group_key
    if not sample.group:
        return NO_GROUP
    return int(hashlib.sha256(sample.group.encode(errors="backslashreplace")).hexdigest()[:_KEY_DIGITS], 16)


def encoded(predictor: Predictor, samples: Sequence[Sample]) -> list[EncodedSample]:
    """The samples with their backbone's vectors, through the feature cache."""
    vectors = predictor.vectors(samples, cached=True) if samples else ()
    return [
        EncodedSample(**vars(sample), vector=vector, stored_key=sample.key(), group_key=group_key(sample))
        for sample, vector in zip(samples, vectors, strict=True)
    ]


def key_text(key: int) -> str:
    """A photo's key as people see it: the first digits of its SHA-256."""
    return f"{key:0{_KEY_DIGITS}x}"


def numbered_groups(samples: Sequence[Sample]) -> Tensor:
    """Each sample's named group by number, and -1 for none."""
    numbers: dict[str, int] = {}
    return torch.tensor([numbers.setdefault(each.group, len(numbers)) if each.group else -1 for each in samples])
