"""Ranking methods, backbones and image sizes on a user's own training photos. No test photo is read."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from mmengine.config import Config

from rcd_mm.apis.configs import load_method
from rcd_mm.apis.fit import DEFAULT_BACKBONE, DEFAULT_METHOD, DEFAULT_NETWORK, train_network
from rcd_mm.apis.fit_config import FitOptions, fit_config
from rcd_mm.apis.preparation import checked, untrained_model
from rcd_mm.engine.host import preserve_global_state
from rcd_mm.engine.kernel_loop import check_kernel_model
from rcd_mm.engine.record import image_size
from rcd_mm.engine.run_state import RunData
from rcd_mm.engine.runner import naming_config_mistakes
from rcd_mm.engine.settings import has_kernel_head, inference_pipeline
from rcd_mm.features.loading import usable_device
from rcd_mm.features.predictor import Predictor
from rcd_mm.fitting.comparison import Figure, Fold, open_set_folds, resampled_figures_of, with_interval
from rcd_mm.fitting.survey import survey
from rcd_mm.osr.answers import Answers
from rcd_mm.osr.kernel import fit_kernel, kernel_outputs
from rcd_runtime.data.catalogue import IN_MEMORY, TRAIN, Catalogue, Entry
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data, read_data
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log

DEFAULT_METHODS = (DEFAULT_METHOD, DEFAULT_NETWORK)
DEFAULT_BACKBONES = (DEFAULT_BACKBONE, "google/siglip-base-patch16-224")


@dataclass(frozen=True)
class Candidate:
    """One way to fit, with its mean figures over the folds and their 95% intervals."""

    method: str
    backbone: str
    image_size: int
    oscr: Figure | None
    """None with two classes, of which neither can play unknown. The accuracy then ranks."""
    accuracy: Figure
    gap: Figure
    """Its ranking figure less the winner's. An interval that holds 0 means that the photos cannot tell them apart."""
    command: str
    """The `rcd fit` that makes this model from all photos."""


def compare(
    data: Data,
    *,
    split: str | Path | None = None,
    methods: Sequence[str] = DEFAULT_METHODS,
    backbones: Sequence[str] = DEFAULT_BACKBONES,
    image_sizes: Sequence[int] | None = None,
    weights: str | Path | None = None,
    device: str | None = None,
    columns: Columns = None,
) -> list[Candidate]:
    """Try every combination on the same folds, on frozen features, and return them with the best first.

    Without `image_sizes`, each backbone has the size that `fit` would give it. A candidate that cannot be tried, as
    when its weights cannot be fetched, is left out with a warning.
    """
    if weights is not None and str(weights).lower() != "none" and len(backbones) > 1:
        raise RCDError("A file of weights fits one backbone, so name just one with --backbones.")
    for method in methods:
        load_method(method)
    catalogue, target = read_data(data, columns).with_copies_grouped(), usable_device(device)
    report = checked(catalogue, split)
    left_out, photos, measured = report.left_out, None, {}
    sizes: Sequence[int | None] = image_sizes or [None]
    with preserve_global_state(target), naming_config_mistakes():
        for backbone, size, method in dict.fromkeys(product(backbones, sizes, methods)):
            options = FitOptions(method, backbone, weights, image_size=size, split=split, photo_rule=report.photo_rule)
            try:
                cfg = fit_config(options, catalogue, left_out, warn=False)
                log.info(f"Trying {method} on {backbone} at {image_size(inference_pipeline(cfg))} pixels.")
                photos = photos or _SharedPhotos(options, catalogue, left_out, target)
                answers = photos.answers(options, cfg, device)
            except RCDError as error:
                log.warning(f"Left out {method} on {backbone}: {error}")
                continue
            key = (method, backbone, image_size(inference_pipeline(cfg)))
            measured[key] = resampled_figures_of(photos.table, photos.folds, answers)
    if not measured:
        raise RCDError("No candidate could be tried. The warnings above say why.")
    shared_flags = {"--split": split, "--weights": weights, "--columns": catalogue.columns}
    return _ranked(measured, data if isinstance(data, str | Path) else catalogue.source, shared_flags)


class _SharedPhotos:
    """The photos, groups and folds of every candidate. The first backbone finds the look-alikes and the strays."""

    def __init__(self, options: FitOptions, catalogue: Catalogue, left_out: list[str], device: torch.device) -> None:
        cfg = fit_config(replace(options, method=DEFAULT_METHOD), catalogue, left_out, warn=False)
        partition = RunData(cfg, catalogue).partition
        predictor = Predictor(untrained_model(cfg, partition.classes).to(device))
        found = survey(predictor, partition.training, keep_all=False)
        if found.strays:
            log.warning(f"Left out photos that plainly belong to no class ({len(found.strays)}), as `rcd fit` would.")
        table = found.head_fit.table.take(torch.arange(len(found.kept)))
        self.classes, self.samples, self.table, self.device = (
            partition.classes,
            found.kept,
            table,
            device,
        )
        self.folds = open_set_folds(self.table, len(self.classes))

    def answers(self, options: FitOptions, cfg: Config, device: str | None) -> list[Answers]:
        """For each fold, the candidate's answers for the photos that the fold asks about."""
        if not has_kernel_head(cfg):
            return [self._trained_answers(options, fold, device) for fold in self.folds]
        model = untrained_model(cfg, self.classes).to(self.device)
        vectors, settings = Predictor(model).vectors(self.samples), check_kernel_model(model).settings
        answers = []
        for fold in self.folds:
            labels = torch.searchsorted(fold.classes, self.table.labels[fold.training])
            solution = fit_kernel(vectors[fold.training], labels, len(fold.classes), None, settings).state
            logits, scores = kernel_outputs(solution, vectors[fold.asked])
            answers.append(Answers.from_logits(scores, logits))
        return answers

    def _trained_answers(self, options: FitOptions, fold: Fold, device: str | None) -> Answers:
        """Train as `fit` would, hold-out included, on a catalogue of the fold's training photos."""
        entries, images = [], {}
        for row in fold.training.tolist():
            sample, label, group = self.samples[row], int(self.table.labels[row]), int(self.table.groups[row])
            # Numbers as names keep the classes in their order.
            entries.append(Entry(sample.id, sample.path or sample.id, f"{label:09d}", TRAIN, f"group {group}"))
            images[sample.id] = sample.source
        catalogue = Catalogue(IN_MEMORY, entries, has_parts=False, images=images)
        cfg = fit_config(replace(options, split=None), catalogue, [], warn=False)
        data = RunData(cfg, catalogue)
        predictor = Predictor(untrained_model(cfg, data.partition.classes).to(self.device))
        with TemporaryDirectory() as work_dir:
            train_network(cfg, data, predictor, Path(work_dir), resume=False, device=device)
        score = predictor.model.decision.score
        return predictor.answers([self.samples[row] for row in fold.asked.tolist()], [score])[score.name]


def _ranked(
    measured: dict[tuple, np.ndarray], data: str | Path, shared_flags: dict[str, str | Path | None]
) -> list[Candidate]:
    has_oscr = not np.isnan(next(iter(measured.values()))[0, 0])
    ranking = {key: figures[:, 0 if has_oscr else 1] for key, figures in measured.items()}
    order = sorted(ranking, key=lambda key: -ranking[key][0])
    candidates = []
    for key in order:
        flags = dict(zip(("--method", "--backbone", "--image-size"), key, strict=True))
        flags |= shared_flags
        words = [str(word) for flag, value in flags.items() if value is not None for word in (flag, value)]
        method, backbone, size = key
        candidates.append(
            Candidate(
                method,
                backbone,
                size,
                oscr=with_interval(ranking[key]) if has_oscr else None,
                accuracy=with_interval(measured[key][:, 1]),
                gap=with_interval(ranking[key] - ranking[order[0]]),
                command=shlex.join(["rcd", "fit", str(data), "--out", "model", *words]),
            )
        )
    return candidates
