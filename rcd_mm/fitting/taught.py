"""The features of photos that a model, or an update of it, has learnt from. They stand in for files that are gone."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rcd_mm.features.stored import StoredFeatures
from rcd_mm.features.table import group_key, with_vector
from rcd_mm.store.description import ModelDescription
from rcd_mm.store.model_files import DESCRIPTION_FILE
from rcd_runtime.data.keys import key_in
from rcd_runtime.data.names import quoted
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.tabular import read_limited


class TaughtPhotos:
    """A container of photos' keys. No other model is read until a photo is missed.

    Args:
        stored: The features of the model that is being updated.
        source: Its folder.
        out: The folder of the next model. Updated models are looked for beside both folders.
    """

    def __init__(self, stored: StoredFeatures, source: Path, out: Path) -> None:
        self._stored, self._source, self._out = stored, source, out

    def __contains__(self, key: object) -> bool:
        return key in self._vectors

    @cached_property
    def _vectors(self) -> dict[int, Tensor]:
        own = _vectors_by_key(self._stored)
        vectors = dict(own)
        for theirs in map(_vectors_by_key, self._updates()):
            # An update copies the vectors that it keeps, so equal ones prove the same backbone and preprocessing.
            if any(torch.equal(own[key], theirs[key]) for key in own.keys() & theirs.keys()):
                vectors |= theirs
        return vectors

    def _updates(self) -> Iterator[StoredFeatures]:
        for parent in sorted({Path(os.path.abspath(folder)).parent for folder in (self._source, self._out)}):
            for file in sorted(parent.glob(f"*/{DESCRIPTION_FILE}")):
                description = _description_in(file.parent)
                if description and "updated_from" in description.record:
                    yield from filter(None, [StoredFeatures.read(file.parent, description)])

    def recalled(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples, with their vectors where the reader of a label file gave a key in the place of a file."""

        def recall(sample: Sample) -> Sample:
            key = key_in(os.path.basename(sample.path or ""))
            if key is None or os.path.exists(sample.path or "") or key not in self:
                return sample
            return with_vector(sample, self._vectors[key], key, group_key(sample))

        return list(map(recall, samples))

    def refuse_to_forget(self, unusable: Iterable[str]) -> None:
        """Stop if the model that would be replaced has one of these classes, of which no given photo can be used."""
        earlier = _description_in(self._out)
        if lost := sorted(set(unusable).intersection(earlier.classes if earlier else ())):
            raise RCDError(
                f"{self._out} knows {quoted(lost)}, and would lose that, since none of those photos can be used now. "
                "Put the photos back, or choose another folder."
            )


def _vectors_by_key(features: StoredFeatures) -> dict[int, Tensor]:
    return dict(zip(features.table.keys.tolist(), features.table.vectors, strict=True))


def _description_in(folder: Path) -> ModelDescription | None:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):  # Other programs write a model.json too.
        return ModelDescription.parse(json.loads(read_limited(folder / DESCRIPTION_FILE)))
    return None
