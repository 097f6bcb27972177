"""Sorting a user's photos for a model that is already trained, by what it has seen."""

from collections.abc import Sequence
from pathlib import Path

import torch

from rcd_mm.datasets.catalogue import TRAIN, VAL, Entry
from rcd_mm.datasets.folders import read_data
from rcd_mm.datasets.images import file_digest, load_image
from rcd_mm.datasets.names import quoted
from rcd_mm.datasets.selection import Selection
from rcd_mm.engine.calibration import image_keys
from rcd_mm.engine.feature_cache import cached_digests
from rcd_mm.engine.images import Sample, prefetched
from rcd_mm.errors import RCDError
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.progress import console, track

_SMALL_SIDE = 8


def print_notes(data: str | Path) -> None:
    """What was skipped or reinterpreted in listing the data."""
    for note in read_data(Path(data).expanduser()).notes:
        console.print(f"Warning: {note}")


def readable(samples: Sequence[Sample]) -> list[Sample]:
    """The samples whose images decode. Each other one gets a warning."""
    decoded_before = cached_digests()

    def fault(sample: Sample) -> RCDError | None:
        try:
            if file_digest(sample["img_path"]) not in decoded_before:
                load_image(sample["img_path"], _SMALL_SIDE)
        except RCDError as error:
            return error
        return None

    faults = list(track(prefetched(fault, samples), "Checking images", len(samples)))
    for error in filter(None, faults):
        console.print(f"Warning: {error} It is left out.")
    return [sample for sample, error in zip(samples, faults, strict=True) if error is None]


def seen_in(model: OpenSetClassifier, role: str, samples: Sequence[Sample]) -> list[bool]:
    """For each sample, whether a file with its bytes served the model as a "training" or a "held_out" image."""
    seen = model.decision.evidence.get(f"{role}_images", torch.zeros(0, dtype=torch.long))
    return torch.isin(image_keys(samples), seen).tolist()


class KnownPhotos:
    """The readable images of the model's classes in `train/` and `val/`, each once. Data without parts is `train`."""

    def __init__(self, model: OpenSetClassifier, data: str | Path) -> None:
        self.model, self.data = model, data
        self._selection = Selection(read_data(Path(data).expanduser()), classes=model.classes)
        self.has_parts = self._selection.catalogue.has_parts
        self.train, self.val = (self._samples(self._selection.known(part)) for part in (TRAIN, VAL))

    def _samples(self, entries: Sequence[Entry]) -> list[Sample]:
        samples = readable([{"img_path": entry.path, "gt_label": self._selection.label(entry)} for entry in entries])
        return list({file_digest(sample["img_path"]): sample for sample in samples}.values())

    def _where(self, samples: list[Sample], role: str, seen: bool) -> list[Sample]:
        flags = seen_in(self.model, role, samples)
        return [sample for sample, flag in zip(samples, flags, strict=True) if flag == seen]

    def for_fitting_a_score(self) -> list[Sample]:
        """The model's own training images, if it has a record of them, and any background images beside them."""
        recorded = "training_images" in self.model.decision.evidence
        samples = self._where(self.train, "training", True) if recorded else self.train if self.has_parts else []
        if not samples:
            raise RCDError(f"This score is fitted on the model's training images, and {self.data} has none in train/.")
        return samples + self._samples(self._selection.background())

    def held_out(self) -> list[Sample]:
        """The images that set the model's threshold, or none unless all of them are here."""
        samples = self._where(self.train + self.val, "held_out", True)
        wanted = self.model.decision.evidence.get("held_out_images", torch.zeros(0)).unique()
        return samples if len(image_keys(samples).unique()) == len(wanted) else []

    def for_a_new_threshold(self) -> list[Sample]:
        """`val/` if there is one, else the rest. Images that the model trained on score too high to be used."""
        unsure = self.has_parts and "training_images" not in self.model.decision.evidence
        candidates = self.val if self.val or unsure else self.train
        fresh = self._where(candidates, "training", False)
        if not fresh:
            found = "only images that the model was trained on" if candidates else "no image to calibrate on"
            raise RCDError(
                f"{self.data} has {found}. Give new photos of the model's classes ({quoted(self.model.classes)}), "
                "as class folders or under val/."
            )
        if len(fresh) < len(candidates):
            console.print(f"Left out {len(candidates) - len(fresh):,} images that the model was trained on.")
        labels = {sample["gt_label"] for sample in fresh}
        if absent := [name for label, name in enumerate(self.model.classes) if label not in labels]:
            console.print(f"Warning: The promise omits classes with no image here ({len(absent)}): {quoted(absent)}.")
        return fresh
