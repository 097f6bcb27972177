"""Writing what a test found into a folder, beside whatever else is there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.results import (
    EMBEDDINGS_FILE,
    METRICS_FILE,
    PER_CLASS_FILE,
    PREDICTIONS_FILE,
    RUN_FILE,
    write_results,
)
from rcd_mm.osr.decision import Decision
from rcd_mm.store.ownership import claim
from rcd_runtime.data.samples import Sample

RESULT_FILES = (METRICS_FILE, RUN_FILE, PREDICTIONS_FILE, PER_CLASS_FILE, EMBEDDINGS_FILE)
_PLOTTED_IMAGES = 600


def predictions_of(classes: Sequence[str], samples: Sequence[Sample], closest: Any, scores: Any) -> Predictions:
    return Predictions(
        ids=[sample.id for sample in samples],
        tiers=[sample.tier for sample in samples],
        labels=[sample.label_name for sample in samples],
        closest=[classes[index] for index in closest],
        scores=np.asarray(scores, dtype=np.float64),
    )


def plotted_rows(images: int) -> list[int]:
    """The images whose features are kept for the report, evenly spaced."""
    return np.linspace(0, images - 1, min(images, _PLOTTED_IMAGES)).round().astype(int).tolist()


def write_test(
    folder: str | Path,
    classes: Sequence[str],
    decision: Decision,
    samples: Sequence[Sample],
    predictions: Predictions,
    features: torch.Tensor,
    record: dict[str, Any],
    losses: list[dict] | None = None,
) -> dict[str, float]:
    """Write the result files and return the metrics.

    `features` holds, for each of the `plotted_rows`, the causal feature and then any counterfactual ones.
    """
    claim(Path(folder), RESULT_FILES)
    names = ["causal", *(f"counterfactual_{step}" for step in range(1, features.shape[1]))]
    embeddings = dict(zip(names, features.numpy().swapaxes(0, 1), strict=True))
    return write_results(
        folder,
        predictions,
        classes=classes,
        threshold=decision.threshold,
        record={**record, "score": decision.score.name, "score_options": decision.score.spec()},
        image_paths=[sample.path for sample in samples],
        embeddings={"rows": np.array(plotted_rows(len(samples))), **embeddings},
        losses=losses,
    )
