"""Making the default model: a frozen backbone with the kernel head. It needs no training config and no `Runner`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed
from mmpretrain.registry import MODELS

from rcd_mm.features.predictor import Predictor, keys_of
from rcd_mm.fitting.calibration import calibrate_model
from rcd_mm.fitting.head import fit_head
from rcd_mm.fitting.origin import describe_images, model_recipe, model_record
from rcd_mm.fitting.training_data import TrainingData, usable_negatives
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.decision import CalibrationTargets, Provenance
from rcd_mm.store.description import Origin
from rcd_mm.store.plain_config import check_storable
from rcd_runtime.data.reading import data_name


def square_pipeline(side: int, whole: bool, photo_rule: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The preprocessing of a default model."""
    return [
        {"type": "LoadPhoto", "short_side": side, **({"whole": True} if whole else {}), **photo_rule},
        {"type": "CenterCrop", "crop_size": side},
        {"type": "PackOpenSetInputs"},
    ]


def untrained_model(
    config: Mapping[str, Any], pipeline: list[dict[str, Any]], classes: list[str], seed: int | None
) -> OpenSetClassifier:
    """A model with the first weights that a `Runner` would give it. One that could not be saved is refused."""
    init_default_scope("mmpretrain")
    set_random_seed(seed)
    model = MODELS.build({**config, "head": {**config["head"], "num_classes": len(classes)}})
    model.classes, model.pipeline = classes, pipeline
    check_storable(dict(config), pipeline)
    model.init_weights()
    return model.eval()


class KernelModelFit:
    """A fit of the kernel head. Making it fits the head, and `finish` sets the threshold.

    Args:
        method: A method's facts and its `model`, to which the backbone has been added.
        pipeline: The model's preprocessing.
        data: The checked photos.
        targets: What the decision must meet.
        keep_all: Whether to train on outliers too.
        seed: For random weights, and for a score that draws random numbers.
        device: Where the backbone runs.
    """

    def __init__(
        self,
        method: Mapping[str, Any],
        pipeline: list[dict[str, Any]],
        data: TrainingData,
        targets: CalibrationTargets,
        keep_all: bool,
        seed: int,
        device: torch.device,
    ) -> None:
        given, self._targets, self._seed = data.partition(), targets, seed
        targets.check(len(given.held_out or given.training))
        negatives = usable_negatives(given, pipeline)
        config = method["model"] | {"head": method["model"]["head"] | {"num_classes": len(given.classes)}}
        model = untrained_model(config, pipeline, given.classes, seed).to(device)
        self.predictor = Predictor(model)
        self.head = fit_head(self.predictor, given.training + negatives, keep_all)
        self.partition = replace(self.head.partition, held_out=given.held_out)
        model.provenance = Provenance(stray_images=keys_of(self.head.outliers) if self.head.outliers else None)

        facts = method["method"] | ({"extra_data": True} if negatives else {})
        record = model_record(model, config["backbone"], facts, data_name(data.catalogue), seed)
        record["holdout"] = {"exclude": [*data.left_out, *(sample.id for sample in self.head.outliers)]}
        self.origin = Origin(config, record, model_recipe(config, negatives))
        photos = describe_images(keys_of(self.head.kept))
        self.request = json.dumps([self.origin.recipe, pipeline, photos, asdict(targets)])

    def finish(self, work_dir: Path, resume: bool) -> dict[str, bytes]:
        """Set the threshold. Nothing here takes long enough to need `work_dir` or to `resume`, or leaves a file."""
        calibrate_model(self.predictor, self.partition, self._targets, self._seed, self.head)
        return {}
