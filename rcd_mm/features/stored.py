"""The training photos of a saved model, as far as its `features.safetensors` remembers them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rcd_mm.features.blanks import blanks_and_noise
from rcd_mm.features.predictor import EncodedSample, keys_of
from rcd_mm.features.table import NO_GROUP, FeatureTable
from rcd_mm.store.model_folder import read_features
from rcd_runtime.utils.constants import UNKNOWN, UNKNOWN_NAME

_COLUMNS = ("vectors", "labels", "keys", "given_groups", "groups")


@dataclass(frozen=True)
class StoredFeatures:
    table: FeatureTable
    """The user's photos that were trained on. Strays, photos of `val/` and our own blank images are not among them."""
    classes: list[str]
    keep_all: bool
    """Whether the fit kept its strays."""
    blanks: list[EncodedSample]
    """`blanks_and_noise` with their vectors, if the file has those."""

    @classmethod
    def read(cls, folder: Path, description: dict[str, Any]) -> "StoredFeatures | None":
        """The features beside the model, or None if it has none of its own."""
        contents = read_features(folder, description)
        if contents is None:
            return None
        tensors, images = safetensors.torch.load(contents), blanks_and_noise()
        is_photo = ~torch.isin(tensors["keys"], keys_of(images)) | (tensors["labels"] != UNKNOWN)
        blanks = [
            EncodedSample(**vars(image), vector=vector, stored_key=image.key(), group_key=NO_GROUP)
            for image, vector in zip(images, tensors.get("blank_vectors", ()), strict=False)
        ]
        table = FeatureTable(*(tensors[name][is_photo] for name in _COLUMNS))
        return cls(table, description["classes"], bool(tensors.get("keep_all", False)), blanks)

    def samples(self, paths: Mapping[int, str]) -> list[EncodedSample]:
        """One sample a row. `paths` says, by their keys, where some of the photos once lay."""

        def sample(vector: Tensor, label: int, key: int, group: int) -> EncodedSample:
            path, name = paths.get(key, ""), UNKNOWN_NAME if label == UNKNOWN else self.classes[label]
            return EncodedSample(path, path, label, name, vector=vector, stored_key=key, group_key=group)

        table = self.table
        return list(map(sample, table.vectors, table.labels.tolist(), table.keys.tolist(), table.given_groups.tolist()))
