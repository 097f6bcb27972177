"""Fitting the score, setting the threshold and saving the model."""

from collections.abc import Collection, Sequence
from itertools import count, islice

import torch
from mmengine.dist import barrier, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from torch import Tensor

from rcd_mm.datasets import file_digest
from rcd_mm.engine.averaging import swap_averaged_weights
from rcd_mm.engine.binding import bound_model, build_part, known_training_samples, model_config
from rcd_mm.engine.collect import Columns, collect, collect_outputs, labels_of, samples_of
from rcd_mm.engine.images import Sample
from rcd_mm.engine.model_folder import save_model
from rcd_mm.engine.plain_config import check_model_config, check_pipeline, inference_config
from rcd_mm.engine.record import training_record
from rcd_mm.errors import RCDError
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.outputs import UNKNOWN, LinearLayer, Outputs
from rcd_mm.osr.scores import FitData, Score
from rcd_mm.osr.thresholds import fit_threshold, highest_level, images_needed
from rcd_mm.progress import console

DEFAULT_ACCEPT = 0.95


def fit_data(model: OpenSetClassifier, training: Sequence[Sample], seed: int = 0) -> FitData:
    """What scores are fitted on. With no samples it serves those that need only the last layer."""
    labels = labels_of(training)
    outputs = collect_outputs(model, training) if training else Outputs(torch.zeros(0, 0), torch.zeros(0, 0))
    known, layer = labels != UNKNOWN, model.head.last_layer()
    return FitData(
        Outputs(outputs.features[known], outputs.logits[known]),
        labels[known],
        model.classes,
        layer and LinearLayer(*(part.detach().cpu() for part in layer)),
        outlier_features=None if known.all() else outputs.features[~known],
        seed=seed,
    )


def image_keys(samples: Sequence[Sample]) -> Tensor:
    """60 bits of each file's digest: enough to know it again, and nothing of its content or name."""
    return torch.tensor([int(file_digest(sample["img_path"])[:15], 16) for sample in samples], dtype=torch.long)


def score_images(
    model: OpenSetClassifier, samples: Sequence[Sample], scores: Sequence[Score], feature_rows: Collection[int] = ()
) -> Columns:
    """From one pass: the "closest" class of each image, and each score under its name.

    In one process, "features" holds the causal and any counterfactual features of the images in `feature_rows`.
    """
    for score in scores:
        score.to(model.data_preprocessor.device)
    wanted = map(set(feature_rows).__contains__, count())

    def compute(inputs: Tensor) -> Columns:
        outputs, pool = model.infer(inputs)
        columns = {score.name: model.known_scores(score, inputs, outputs) for score in scores}
        kept = torch.tensor(list(islice(wanted, len(inputs))), device=inputs.device)
        features = torch.stack([outputs.features, *pool], dim=1)[kept]
        return {"closest": outputs.logits.argmax(1), "features": features, **columns}

    return collect(model, samples, compute, any(map(model.score_needs_images, scores)))


def accept_level(accept: float | None, rule: str, images: int, usual: float = DEFAULT_ACCEPT) -> float:
    """The level to use. A usual one that these images cannot promise is lowered; a stated one is refused."""
    if accept is not None:
        fit_threshold(range(images), accept, rule, correct=[True] * images)
        return accept
    return highest_level(images) if rule == "conformal" and images < images_needed(usual) else usual


def calibrate(
    model: OpenSetClassifier,
    held_out: Sequence[Sample],
    training: Sequence[Sample] | None = None,
    accept: float | None = None,
    rule: str = "conformal",
    seed: int = 0,
    usual: float = DEFAULT_ACCEPT,
) -> None:
    """Fit the model's score on `training`, if given, and set its threshold from `held_out`, if there are any."""
    decision = model.decision
    level = accept_level(accept, rule, len(held_out), usual) if held_out else None
    if training is not None:
        decision.score.fit(fit_data(model, training if decision.score.needs_training_images else [], seed))
        decision.score.to(model.data_preprocessor.device)
    decision.threshold = None
    if level is None:
        return
    if accept is None and level < usual:
        console.print(
            f"Only {len(held_out)} images are held out, so the threshold promises to accept {level:.0%} of known "
            f"images. {usual * 100:g}% needs {images_needed(usual)}."
        )
    columns = score_images(model, held_out, [decision.score])
    scores, correct = columns[decision.score.name], columns["closest"] == labels_of(held_out)
    decision.threshold = fit_threshold(scores.numpy(), level, rule, correct.numpy())
    decision.evidence |= {"held_out_scores": scores, "held_out_images": image_keys(held_out)}


@HOOKS.register_module()
class CalibrationHook(Hook):
    """After training: calibrates the weights that ship and writes the model's two files. Before a test: calibrates.

    Args:
        accept: The share of known images to accept. By default 0.95, or what the held-out images allow.
        rule: "conformal", "paper" or "paper_correct".
    """

    def __init__(self, accept: float | None = None, rule: str = "conformal") -> None:
        self.accept, self.rule = accept, rule
        self._calibrated = False

    def before_train(self, runner: Runner) -> None:
        """Whatever would fail after the last epoch fails now."""
        model, held_out = bound_model(runner), len(build_part(runner.cfg, "holdout"))
        if held_out or (self.accept and runner.cfg.train_dataloader.dataset.get("holdout") != 0):
            accept_level(self.accept, self.rule, held_out)
        try:
            check_model_config(inference_config(model_config(runner.cfg)))
            check_pipeline(inference_config(model.pipeline))
        except RCDError as error:
            raise RCDError(f"This model could not be saved: {error}") from error

    def after_train(self, runner: Runner) -> None:
        # They stay in place: a test that follows starts a new average from them.
        swap_averaged_weights(runner)
        model = self._calibrate(runner)
        runner.message_hub.update_info("history", runner.train_loop.history)
        if is_main_process():
            model.decision.evidence["training_images"] = image_keys(known_training_samples(runner.cfg))
            save_model(model, runner.work_dir, model_config(runner.cfg), training_record(runner.cfg, model))
            runner.logger.info(f"Saved the model in {runner.work_dir}")
        barrier()

    def before_test(self, runner: Runner) -> None:
        if not self._calibrated:
            swap_averaged_weights(runner)
            self._calibrate(runner)
            swap_averaged_weights(runner)

    def _calibrate(self, runner: Runner) -> OpenSetClassifier:
        model = bound_model(runner)
        # Background images are outliers for a score even where the network does not train on them.
        training = build_part(runner.cfg, "train", **runner.cfg.get("score_data", {}))
        held_out = build_part(runner.cfg, "holdout")
        calibrate(model, samples_of(held_out), samples_of(training), self.accept, self.rule, runner.seed)
        self._calibrated = True
        return model
