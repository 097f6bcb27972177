"""The default model starts on the small backbone, and gets a second one where its training photos show that it pays."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rcd_mm.apis.fit_options import SECOND_BACKBONE
from rcd_mm.apis.kernel_fit import KernelFit
from rcd_mm.features.encoder import Encoder
from rcd_mm.fitting.assessment import GOOD_ACCURACY, GOOD_REJECTION
from rcd_mm.fitting.choice import PairedFigures
from rcd_mm.fitting.left_out import accuracy_and_rejection, compare_heads
from rcd_mm.fitting.training_data import TrainingData
from rcd_mm.models.backbones.partial_weights import PartialWeights
from rcd_mm.models.backbones.text_tower import TOKEN_TABLE, TOKENIZER_FILE
from rcd_mm.models.backbones.transformers_encoder import require_transformers
from rcd_mm.models.backbones.weights import local_file
from rcd_mm.store.description import Origin
from rcd_runtime.utils.errors import RCDError, cause_of
from rcd_runtime.utils.progress import log

LEAST_GAIN = 0.01
"""A smaller gain in OSCR is not worth the time, however sure it is."""
FEW_PHOTOS_A_CLASS = 5
"""So few seldom prove a gain, although they profit most. Any gain then counts; benchmarks/kernel/joined.py has why."""
SECOND_COST = 3
"""How many times as long as the small backbone the second takes for a photo."""
_TOKENIZER_MEGABYTES = 34
_TIMED_PHOTOS = 2


class BackboneSearch:
    """Finishes a kernel fit or, where the options leave the backbone open, a better one on two backbones."""

    def __init__(self, first: KernelFit, data: TrainingData, device: torch.device) -> None:
        self._first, self._options, self._data, self._device = first, first.options, data, device

    def kept_in(self, record: Mapping[str, Any]) -> KernelFit:
        """The fit that a finished model with this record must match, if it is the outcome of this one."""
        is_joined = record["backbone"] == f"{self._first.origin.record['backbone']} + {SECOND_BACKBONE}"
        return self._joined_fit() if is_joined and self._options.searches_backbone else self._first

    def finish(self, work_dir: Path, resume: bool) -> tuple[KernelFit, Origin, dict[str, bytes]]:
        """The finished fit to save, its origin with any comparison, and its files."""
        kept, record = self.best()
        kept.head.warn_of_findings()
        return kept, replace(kept.origin, record=kept.origin.record | record), kept.finish(work_dir, resume)

    def best(self) -> tuple[KernelFit, dict[str, Any]]:
        """The fit to keep, and what a model's record says of the search."""
        kept, comparison = self._search() if self._options.searches_backbone else (self._first, None)
        return kept, {"comparison": comparison, "tried_second_backbone": True} if comparison else {}

    def _search(self) -> tuple[KernelFit, str | None]:
        """The fit to keep, and a paragraph on why."""
        first, small = self._first, self._first.origin.record["backbone"]
        accuracy, rejection = accuracy_and_rejection(first.head, self._options.targets)
        # A model that is not good only for want of photos to prove it would be no better on two backbones.
        if accuracy < GOOD_ACCURACY:
            fault = f"names the right class for only {accuracy:.0%} of the photos"
        elif rejection < GOOD_REJECTION:
            fault = f"would reject only about {rejection:.0%} of unknown photos"
        else:
            return first, None
        try:
            log.info(
                f"On {small} alone, the model {fault}. So {SECOND_BACKBONE} is tried beside it, which takes "
                f"{self._cost()}. To skip this, pass --backbone {self._options.backbone}."
            )
            joined = self._joined_fit()
        except RCDError as error:
            log.warning(f"The model {fault}, and a second backbone could not be tried. {error}")
            return first, (
                f"A second backbone, {SECOND_BACKBONE}, often helps such a model, but could not be tried. Fit again "
                "once it can be loaded."
            )
        figures = compare_heads(first.head, joined.head)
        is_few = len(first.partition.training) <= FEW_PHOTOS_A_CLASS * len(first.partition.classes)
        gain = figures.oscr[1] - figures.oscr[0] if figures.oscr else 0.0
        is_kept = gain > 0 if is_few else gain >= LEAST_GAIN and figures.is_clear_gain
        return joined if is_kept else first, _paragraph(figures, is_kept)

    def _joined_fit(self) -> KernelFit:
        options = replace(self._options, backbone=f"{self._options.backbone}+{SECOND_BACKBONE}")
        return KernelFit(options, self._data, self._device)

    def _cost(self) -> str:
        """The download and the time in words. Without a network or the library, it fails before anything is spent."""
        require_transformers()
        try:
            weights = PartialWeights(SECOND_BACKBONE)
            # Of the table of tokens, the class names need a few rows.
            megabytes = weights.bytes_to_fetch(key for key in weights.shapes if key != TOKEN_TABLE) / 1e6
        except Exception as error:
            raise RCDError(f"Could not reach {SECOND_BACKBONE} ({cause_of(error, 80)}).") from error
        megabytes += 0 if local_file(SECOND_BACKBONE, [TOKENIZER_FILE]) else _TOKENIZER_MEGABYTES
        photos = len(self._first.head.samples) + len(self._first.partition.held_out)
        minutes = math.ceil(photos * SECOND_COST * self._seconds_a_photo() / 60)
        download = f"a download of up to {math.ceil(megabytes):,} MB and " if megabytes else ""
        return f"{download}about {minutes:,} minute{'s' * (minutes > 1)}, unless its features are cached"

    def _seconds_a_photo(self) -> float:
        """The small backbone's. It is timed here, since its features may all have come from the cache."""
        side, encoder = self._options.chosen_backbone.image_size, Encoder(self._first.predictor.model)
        images, times = [np.zeros((side, side, 3), np.uint8)] * _TIMED_PHOTOS, []
        for _ in range(2):  # The first pass also warms up.
            started = time.perf_counter()
            encoder(images)
            times.append(time.perf_counter() - started)
        return min(times) / _TIMED_PHOTOS


def _paragraph(figures: PairedFigures, is_kept: bool) -> str:
    (before, after), oscr = figures.accuracy, figures.oscr
    changes = [f"the accuracy went from {before:.1%} to {after:.1%}"] if min(before, after) < 1 else []
    changes += [f"the OSCR, which also weighs rejection, went from {oscr[0]:.3f} to {oscr[1]:.3f}"] if oscr else []
    text = f"On the training photos, with {SECOND_BACKBONE} as a second backbone, {', and '.join(changes)}"
    if is_kept:
        return f"{text}. So the model has both, and takes about {1 + SECOND_COST} times as long for a photo."
    return f"{text}. That is no clear gain, so the model does without it."
