"""Training a config on a fold of its known classes, and measuring scores there. No test image is opened."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config

from rcd_mm.apis.configs import complete_backbone
from rcd_mm.apis.runs import choose_checkpoint, prepared
from rcd_mm.datasets.base import samples_of
from rcd_mm.engine.run_state import RunData, RunState, bound_model, predictor_of
from rcd_mm.engine.runner import open_runner
from rcd_mm.engine.settings import inference_pipeline
from rcd_mm.evaluation.summary import summarise
from rcd_mm.fitting.calibration import fit_scores
from rcd_mm.osr.scores import build_score
from rcd_mm.store.results import predictions_of


def use_fold(cfg: Config, index: int, count: int, most_classes: int = 0) -> None:
    """Point the config at a fold of its training images, and take its test data away."""
    fold = {"index": index, "count": count, "most_classes": most_classes}
    cfg.train_dataloader.dataset.update(fold=fold, holdout=0)
    cfg.test_pipeline = inference_pipeline(cfg)
    cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    # Nothing is held out, so no threshold can be promised.
    hooks = cfg.get("custom_hooks") or []
    cfg.custom_hooks = [hook for hook in hooks if "CalibrationHook" not in str(hook["type"])]
    cfg.custom_hooks.append({"type": "mmpretrain.CalibrationHook"})


def validate(cfg: Config, scores: Sequence[str | Mapping[str, Any] | None]) -> list[dict[str, float] | None]:
    """Train a config that `use_fold` has changed, or go on with that, and return each score's metrics on its fold.

    None stands for the config's own score. A score that does not suit the head gets None. No model is saved.
    """
    gc.collect()  # Only the collector frees the last run's network, which lies in a cycle of references.
    state = RunState(RunData(cfg), saves_model=False)
    with prepared(cfg, state.data, None):
        choose_checkpoint(cfg, resume=True, quiet=True)
        complete_backbone(cfg)
        with open_runner(cfg, state, quiet=True) as runner:
            runner.train()
            model, predictor, partition = bound_model(runner), predictor_of(runner), state.data.partition
            asked = samples_of(state.data.build(cfg.train_dataloader.dataset, part="test"))
            built = [model.decision.score if spec is None else build_score(spec) for spec in scores]
            suited = list(filter(model.suits, built))
            unfitted = [score for score in suited if score is not model.decision.score]
            fit_scores(predictor, unfitted, [*partition.training, *partition.background], runner.seed)
            answers = predictor.answers(asked, suited)
    metrics = (summarise(predictions_of(model.classes, asked, each.closest, each.scores)) for each in answers)
    return [next(metrics) if score in suited else None for score in built]
