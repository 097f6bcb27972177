"""The steps of a fit that come before any head is trained: checking the photos, and surveying their features."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed
from mmengine.runner.checkpoint import load_state_dict
from mmpretrain.registry import MODELS

from rcd_mm.apis.fit_config import FitOptions, calibration_settings, fit_config
from rcd_mm.engine.run_state import RunData, check_mixing
from rcd_mm.engine.settings import has_kernel_head, inference_pipeline, model_config
from rcd_mm.features.cache import cached_digests
from rcd_mm.features.predictor import Predictor, keys_of
from rcd_mm.fitting.calibration import CalibrationTargets
from rcd_mm.fitting.photos import among, readable, say_what_was_understood
from rcd_mm.fitting.survey import Survey, survey
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.audit.near_duplicates import DEFAULT_RULE, find_near_duplicates
from rcd_mm.osr.decision import Provenance
from rcd_mm.store.checkpoints import check_weights_fit, read_checkpoint
from rcd_mm.store.plain_config import check_storable
from rcd_runtime.data.catalogue import VAL, Catalogue
from rcd_runtime.data.check import CheckReport, check_data
from rcd_runtime.data.names import quoted
from rcd_runtime.data.samples import Partition
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log

_LARGEST_GROUP_IN_HOLDOUTS = 1.75
"""A group of twice the hold-out's size is never drawn, so a class of such groups would give no evidence."""
_LARGER_HOLDOUTS = (0.25, 0.3, 0.35, 0.4)


@dataclass(frozen=True)
class PreparedFit:
    cfg: Config
    """It says which photos are left out and which belong together, so it trains the same model by itself."""
    data: RunData
    predictor: Predictor
    """Its model has the backbone's weights and an untrained head."""
    promise: CalibrationTargets
    survey: Survey | None


def checked(catalogue: Catalogue, split: str | Path | None) -> CheckReport:
    """Check the data as `rcd check` does, say what was found, and stop at an error."""
    say_what_was_understood(catalogue)
    report = check_data(catalogue, split, decode_test=False, known_readable=cached_digests())
    for warning in report.warnings:
        log.warning(warning)
    if report.errors:
        raise RCDError(" ".join(report.errors))
    for remark in report.remarks:
        log.info(remark)
    return report


def prepare(options: FitOptions, catalogue: Catalogue, device: torch.device) -> PreparedFit:
    report = checked(catalogue, options.split)
    options = replace(options, photo_rule={} if options.is_first_release else report.photo_rule)
    cfg = fit_config(options, catalogue, report.left_out)
    dataset, partition = cfg.train_dataloader.dataset, RunData(cfg, catalogue).partition
    if unfit := _unfit_background(partition, inference_pipeline(cfg)):
        dataset.exclude = [*dataset.get("exclude", ()), *unfit]
        partition = RunData(cfg, catalogue).partition
    hook, is_kernel = calibration_settings(cfg), has_kernel_head(cfg)
    promise = CalibrationTargets(**{key: hook[key] for key in ("accept", "rule", "max_error") if key in hook})
    if is_kernel or dataset.get("holdout") != 0:
        promise.check(len(partition.held_out) or (len(partition.training) if is_kernel else 0))
    predictor = Predictor(untrained_model(cfg, partition.classes).to(device))
    if options.is_first_release:
        return PreparedFit(cfg, RunData(cfg, catalogue), predictor, promise, None)

    from_val = {entry.id for entry in catalogue.part(VAL)}
    # The survey's fit becomes a kernel model's head, so that one must not see held-out photos.
    drawn = [sample for sample in partition.held_out if sample.id not in from_val and not is_kernel]
    place = {entry.id: number for number, entry in enumerate(catalogue.entries)}
    known = sorted(partition.training + drawn, key=lambda sample: place[sample.id])
    found = survey(predictor, known + (partition.background if is_kernel else []), options.keep_all)
    if found.strays:
        dataset.exclude = [*dataset.get("exclude", ()), *(sample.id for sample in found.strays)]
        predictor.model.provenance = Provenance(stray_images=keys_of(found.strays))
    if drawn and (lookalikes := _lookalikes(found, share=len(drawn) / len(known))):
        _hold_out_whole(lookalikes, cfg, catalogue, promise)
    return PreparedFit(cfg, RunData(cfg, catalogue), predictor, promise, found)


def _hold_out_whole(
    lookalikes: list[list[str]], cfg: Config, catalogue: Catalogue, promise: CalibrationTargets
) -> None:
    """Keep look-alikes together. If that leaves too few held-out photos for the promise, hold out a larger share."""
    dataset = cfg.train_dataloader.dataset
    asked, dataset.groups = dataset.holdout, lookalikes
    for share in (asked, *(larger for larger in _LARGER_HOLDOUTS if larger > asked)):
        dataset.holdout = share
        if (held_out := len(RunData(cfg, catalogue).partition.held_out)) and promise.is_possible(held_out):
            if share != asked:
                log.info(f"Look-alikes are held out together, so {share:.0%} of the photos are, to have enough.")
            return
    dataset.holdout = asked
    del dataset.groups
    log.warning(
        "So many photos look alike to this backbone that they cannot be held out together. Held-out photos therefore "
        "resemble training ones, and the threshold and the assessment may be too hopeful. Add more varied photos."
    )


def _lookalikes(found: Survey, share: float) -> list[list[str]]:
    """The ids in each group of several photos, in groups small enough for a hold-out of this share to take them."""
    table, members = found.head_fit.table, defaultdict(list)
    rule = replace(DEFAULT_RULE, largest_share=min(DEFAULT_RULE.largest_share, _LARGEST_GROUP_IN_HOLDOUTS * share))
    groups = find_near_duplicates(table.vectors, table.labels, table.given_groups, rule)
    for sample, group in zip(found.kept, groups.tolist(), strict=False):
        members[group].append(sample.id)
    return [ids for ids in members.values() if len(ids) > 1]


def _unfit_background(partition: Partition, pipeline: list[dict]) -> list[str]:
    """The ids of the photos of no class that cannot be read, or that are also given as photos of a class."""
    if not partition.background:
        return []
    usable = readable(partition.background, pipeline)
    if known := among(keys_of(partition.training + partition.held_out), usable):
        log.warning(
            f"Photos of no class that are also in a class count only there ({len(known)}): "
            f"{quoted(sample.id for sample in known)}."
        )
    kept = set(usable) - set(known)
    return [sample.id for sample in partition.background if sample not in kept]


def untrained_model(cfg: Config, classes: list[str]) -> OpenSetClassifier:
    """The config's model with its first weights, which are those that a `Runner` would give it."""
    init_default_scope(cfg.get("default_scope", "mmpretrain"))
    set_random_seed(cfg.get("randomness", {}).get("seed"))
    config = model_config(cfg)
    config["head"]["num_classes"] = len(classes)
    model = MODELS.build(config)
    check_mixing(model, cfg)
    model.classes, model.pipeline = classes, inference_pipeline(cfg)
    check_storable(config, model.pipeline)
    model.init_weights()
    if cfg.get("load_from"):
        weights, _ = read_checkpoint(Path(cfg.load_from).expanduser())
        check_weights_fit(model, weights, only_backbone=True)
        load_state_dict(model, weights, logger="current")
    return model.eval()
