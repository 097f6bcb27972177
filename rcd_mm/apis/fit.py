"""From a user's photos to a calibrated model that says how good it is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from rcd_mm.apis.configs import flips
from rcd_mm.apis.fit_config import FitOptions
from rcd_mm.apis.model import Model
from rcd_mm.apis.preparation import PreparedFit, prepare
from rcd_mm.apis.runs import choose_checkpoint, prepared
from rcd_mm.engine.host import preserve_global_state
from rcd_mm.engine.kernel_loop import check_kernel_model
from rcd_mm.engine.record import describe_images, origin_of
from rcd_mm.engine.run_state import RunData, RunState
from rcd_mm.engine.runner import naming_config_mistakes, open_runner
from rcd_mm.engine.settings import first_change, flat_settings, has_kernel_head
from rcd_mm.features.loading import usable_device
from rcd_mm.features.predictor import Predictor, keys_of
from rcd_mm.fitting.calibration import calibrate_trained
from rcd_mm.fitting.saving import rejection_by_stand_in, save_assessed
from rcd_mm.fitting.survey import audit_csv, warn_of_findings
from rcd_mm.store.model_files import holds_model, writing_model
from rcd_mm.store.model_folder import AUDIT_FILE, FEATURES_FILE, FIT_CONFIG_FILE, FIT_FILES, FIT_LOG_FILE, load_model
from rcd_mm.store.ownership import refuse_foreign
from rcd_mm.store.plain_config import inference_config
from rcd_mm.store.unfinished_fit import UnfinishedFit
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data, read_data
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log

DEFAULT_METHOD = "kernel"
DEFAULT_NETWORK = "rcd"
"""The method of a fit that names none, but gives an option that only a trained network can use."""
DEFAULT_BACKBONE = "facebook/dinov2-small"
_RECORDED = ("epochs", "seed", "pretraining")
_FLIPS = "Training flips the photos at random. If a mirror image can be of another class, pass --no-flip."


def fit(
    data: Data,
    out: str | Path,
    *,
    split: str | Path | None = None,
    method: str | Path | None = None,
    backbone: str = DEFAULT_BACKBONE,
    weights: str | Path | None = None,
    finetune: bool = False,
    image_size: int | None = None,
    epochs: int | None = None,
    score: str | None = None,
    accept: float | None = None,
    seed: int = 0,
    background: str | Path | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    resize: str | None = None,
    max_error: float | None = None,
    keep_all: bool = False,
    columns: Columns = None,
    flip: bool = True,
) -> Model:
    """Learn the classes in `data`, set the threshold, and save the model in `out` with its assessment and audit.

    The arguments are the options of `rcd fit`. `weights` is a file, or "none" for random weights.
    """
    out, target = Path(out).expanduser(), usable_device(device)
    with writing_model(out, overwrite or resume), preserve_global_state(target), naming_config_mistakes():
        refuse_foreign(out, FIT_FILES)
        catalogue, unfinished = read_data(data, columns), UnfinishedFit(out)
        # What the first release began is finished, or recognised, with that release's defaults.
        is_first_release = resume and (unfinished.is_first_release() or (not overwrite and _is_first_release(out)))
        catalogue = catalogue if is_first_release else catalogue.with_copies_grouped()
        wants_network = is_first_release or finetune or cfg_options or epochs is not None or score is not None
        options = FitOptions(
            method=method or (DEFAULT_NETWORK if wants_network else DEFAULT_METHOD),
            backbone=backbone,
            weights=weights,
            finetune=finetune,
            image_size=image_size,
            resize=resize or ("crop" if is_first_release else "whole"),
            split=split,
            background=background,
            epochs=epochs,
            score=score,
            seed=seed,
            cfg_options=cfg_options or {},
            accept=accept,
            max_error=max_error,
            keep_all=keep_all,
            is_first_release=is_first_release,
            flip=flip,
        )
        job = prepare(options, catalogue, target)
        text = job.cfg.pretty_text
        if holds_model(out) and not overwrite and not unfinished.was_started(text):
            model = Model(out, device)
            _refuse_another_request(model, job)
            log.info(f"{out} already holds the finished model.")
            return model
        if job.survey:
            warn_of_findings(job.survey, job.predictor.model.classes)
        with unfinished.workplace(text, is_first_release) as work_dir:
            if job.survey and has_kernel_head(job.cfg):
                check_kernel_model(job.predictor.model).adopt(job.survey.head_fit.kernel.state)
                calibrate_trained(job.predictor, job.data.partition, job.promise, seed, job.survey.head_fit)
                started_from, training_log = None, None
            else:
                if flips(job.cfg):
                    log.info(_FLIPS)
                started_from = train_network(job.cfg, job.data, job.predictor, work_dir, resume, device)
                training_log = b"".join(path.read_bytes() for path in sorted(work_dir.glob("*/*.log")))
            # The config has no work directory, so that rerunning it leaves this model alone.
            files = {FIT_CONFIG_FILE: None if catalogue.images else text.encode(), FIT_LOG_FILE: training_log}
            _save(job, out, started_from, files)
        return Model(out, device)


def train_network(
    cfg: Config, data: RunData, predictor: Predictor, work_dir: Path, resume: bool, device: str | None
) -> str | None:
    """Train and calibrate the predictor's model. Returns where its first weights came from, if a checkpoint says."""
    cfg = Config(
        {**cfg.to_dict(), "work_dir": str(work_dir)}, cfg.pretty_text, FIT_CONFIG_FILE, format_python_code=False
    )
    state = RunState(data, saves_model=False, predictor=predictor)
    with prepared(cfg, data, device):
        choose_checkpoint(cfg, resume, quiet=True)
        with open_runner(cfg, state, quiet=True) as runner:
            runner.train()
    return state.started_from


def _save(job: PreparedFit, out: Path, started_from: str | None, files: dict[str, bytes | None]) -> None:
    model, found, remarks = job.predictor.model, job.survey, []
    files[AUDIT_FILE] = audit_csv(found, model.classes).encode() if found else None
    files[FEATURES_FILE] = found.features_file() if found and model.frozen_backbone else None
    measures_rejection = has_kernel_head(job.cfg) and model.decision.score.needs_head_score
    if found and model.decision.threshold and not measures_rejection:
        remarks = rejection_by_stand_in(found.head_fit, model.classes, model.decision.threshold.level)
    save_assessed(model, out, origin_of(job.cfg, model, job.data.partition, started_from), files, remarks)


def _is_first_release(folder: Path) -> bool:
    return holds_model(folder) and "recipe" not in load_model(folder)[1]


def _refuse_another_request(model: Model, job: PreparedFit) -> None:
    """Stop if the finished model is not the one that this fit would make."""
    stored, decision, partition = model.description, model.classifier.decision, job.data.partition
    wanted = origin_of(job.cfg, job.predictor.model, partition)
    then = {
        "classes": model.classes,
        "method": stored["record"]["method"].get("name"),
        "training images": describe_images(model.classifier.provenance.training_images),
        "level": model.threshold and model.threshold.level,
        "cap on errors": decision.error_cap and decision.error_cap.max_error,
        "model": stored["model"],
        "pipeline": stored["pipeline"],
        **{key: stored["record"].get(key) for key in _RECORDED},
    }
    now = {
        "classes": partition.classes,
        "method": wanted.record["method"].get("name"),
        "training images": describe_images(keys_of(partition.training)),
        "level": job.promise.accept or (model.threshold and job.promise.level(model.threshold.images)),
        "cap on errors": job.promise.max_error,
        "model": inference_config({**wanted.config, "score": job.predictor.model.decision.score.spec()}),
        "pipeline": job.predictor.model.pipeline,
        **{key: wanted.record[key] for key in _RECORDED},
    }
    change = first_change(flat_settings(then), flat_settings(now))
    # A model of the first release has no recipe, so a changed rate, say, goes unnoticed there.
    if "recipe" in stored:
        change = change or first_change(stored["recipe"], wanted.recipe or {})
    if change:
        raise RCDError(
            f"{model.folder} holds a finished model that differs from this fit. Its {change[0]}: {change[1]}; "
            f"this fit's: {change[2]}. Choose another folder, or pass --overwrite."
        )
