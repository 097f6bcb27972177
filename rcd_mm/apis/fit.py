"""From a user's photos to a calibrated model that says how good it is."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rcd_mm.apis.backbone_search import BackboneSearch
from rcd_mm.apis.compared_fit import ComparedFit, Fit
from rcd_mm.apis.fit_options import DEFAULT_BACKBONE, DEFAULT_METHOD, FINETUNED_METHOD, FitOptions
from rcd_mm.apis.kernel_fit import KernelFit
from rcd_mm.apis.model import Model
from rcd_mm.apis.network_fit import NetworkFit
from rcd_mm.apis.zero_shot_fit import ZeroShotFit
from rcd_mm.engine.runner import naming_config_mistakes, preserve_global_state
from rcd_mm.exporting.folder_graphs import trace_saved
from rcd_mm.features.loading import usable_device
from rcd_mm.fitting.class_texts import ClassTexts
from rcd_mm.fitting.origin import refuse_another_fit, without_locations
from rcd_mm.fitting.saving import save_fitted
from rcd_mm.fitting.training_data import TrainingData
from rcd_mm.store.model_files import holds_model, writing_model
from rcd_mm.store.model_folder import FIT_FILES, load_model
from rcd_mm.store.ownership import refuse_foreign
from rcd_mm.store.unfinished_fit import UnfinishedFit
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data, read_data
from rcd_runtime.utils.progress import collecting_warnings, log


def fit(
    data: Data,
    out: str | Path,
    *,
    split: str | Path | None = None,
    method: str | Path | None = None,
    backbone: str | None = None,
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
    reject: float | None = None,
    descriptions: Mapping[str, str] | None = None,
) -> Model:
    """Learn the classes in `data`, set the threshold, and save the model with its assessment and audit.

    Args:
        data: Class folders, a label file, a labelling tool's export, or a `Catalogue`.
        out: The folder to write.
        split: A split file or a published split's name, which says which classes are known.
        method: A method's name or file. By default it is "kernel", or "plain" with `finetune`.
        backbone: A model of timm or transformers, or "A+B" for two that the kernel method joins. By default it is
            DINOv2-S, and the kernel method adds SigLIP 2 where the training photos show that it helps. MCM takes
            SigLIP 2 alone.
        weights: A file with the backbone's weights, or "none" for random ones. By default they are downloaded.
        finetune: Whether to train the backbone too. Without a `method`, the default model is saved instead unless the
            network is clearly better on the held-out photos.
        image_size: In pixels. By default it is the backbone's own, or 224.
        epochs: How long a network trains. The kernel method refuses it.
        score: How to tell known from unknown. By default it is the method's.
        accept: The share of known photos to accept. By default it is 0.95, or what the photos allow.
        seed: Seeds a network's training and the choice of its held-out photos.
        background: A folder of photos of no class, which teach the model what to reject.
        cfg_options: Changes to a network's config, by dotted keys. The kernel method takes only those of `model`.
        resume: Whether to go on with an interrupted fit. A finished model of the same fit is left as it is.
        overwrite: Whether to replace a model that is in `out`.
        device: Such as "cpu" or "cuda:1". By default it is a GPU, if there is one.
        resize: "whole" squeezes each photo to a square, which is the default, and "crop" cuts out its centre.
        max_error: A cap on the share of wrong answers, which makes the least confident ones "unsure".
        keep_all: Whether to train also on photos that plainly belong to no class.
        columns: How to read a label file, as `--columns` says it.
        flip: Whether a network trains on mirrored photos too, where they are found to keep their class.
        reject: The share of the photos of no class to reject. It sets the threshold in the place of `accept`.
        descriptions: By class, a few words on what its photos show. A backbone that reads text takes them for its name.

    Returns:
        The saved model.
    """
    out, target = Path(out).expanduser(), usable_device(device)
    with (
        writing_model(out, overwrite or resume),
        preserve_global_state(target),
        naming_config_mistakes(),
        collecting_warnings() as warnings,
    ):
        refuse_foreign(out, FIT_FILES)
        catalogue, unfinished = read_data(data, columns), UnfinishedFit(out)
        # A run that is stored in format 1 can only go on with the defaults that began it.
        is_format_1 = resume and unfinished.is_format_1(or_finished=not overwrite)
        # In format 2, each of these options began RCD.
        chose_rcd = finetune or cfg_options or epochs is not None or score is not None
        if is_format_1 or (resume and chose_rcd and unfinished.began_with("name='rcd'")):
            method = method or "rcd"
        options = FitOptions(
            method=method or (FINETUNED_METHOD if finetune else DEFAULT_METHOD),
            backbone=DEFAULT_BACKBONE if backbone is None else backbone,
            names_backbone=backbone is not None,
            weights=weights,
            finetune=finetune,
            image_size=image_size,
            resize=resize or ("crop" if is_format_1 else "whole"),
            epochs=epochs,
            score=score,
            seed=seed,
            cfg_options=cfg_options or {},
            accept=accept,
            max_error=max_error,
            keep_all=keep_all,
            flip=flip,
            reject=reject,
            keeps_better=finetune and not method,
            descriptions=descriptions,
        )
        photos = TrainingData.checked(catalogue if is_format_1 else catalogue.with_copies_grouped(), split, background)

        job: Fit | ZeroShotFit
        choice: ComparedFit | BackboneSearch | ZeroShotFit
        if options.is_zero_shot:
            job = choice = ZeroShotFit(options, photos, target)
        elif options.trains_network:
            job = NetworkFit(options, photos, target, is_format_1, resumed=unfinished if resume else None)
            choice = ComparedFit(job, options, photos, target)
        else:
            job = KernelFit(options, photos, target)
            choice = BackboneSearch(job, photos, target)
        if holds_model(out) and not overwrite and not unfinished.was_started(job.request):
            job = choice.kept_in(load_model(out)[1].record)
            refuse_another_fit(out, job.predictor.model, job.partition, options.targets, job.origin)
            log.info(f"{out} already holds the finished model.")
            return Model(out, device)
        with unfinished.workplace(job.request, is_format_1) as work_dir:
            job, origin, files = choice.finish(work_dir, resume)
            origin = replace(origin, warnings=without_locations(warnings, catalogue.source, background))
            save_fitted(job.predictor, job.head, job.partition.held_out, out, origin, files)
        if descriptions:
            ClassTexts.of_record(origin.record).warn_if_unread()
        saved = Model(out, device)
        trace_saved(job.predictor.model, out, saved.description, with_backbone=True)
        return saved
