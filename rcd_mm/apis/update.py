"""Teaching a saved model new photos, classes or junk. It is fitted again from its stored features, in seconds."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rcd_mm.apis.calibrate import NO_CAP, usual_level
from rcd_mm.apis.model import Model
from rcd_mm.engine.record import describe_images
from rcd_mm.features.loading import load_classifier
from rcd_mm.features.predictor import EncodedSample, Predictor, keys_of
from rcd_mm.features.stored import StoredFeatures
from rcd_mm.features.table import encoded
from rcd_mm.fitting.additions import Merged, classes_to_remove, each_once, given_photos, merge, numbered
from rcd_mm.fitting.assessment import NOT_MEASURED, Assessment, ClassFigures
from rcd_mm.fitting.calibration import CalibrationTargets, calibrate_trained
from rcd_mm.fitting.photos import list_with_warnings
from rcd_mm.fitting.saving import assessment_of, save_assessed
from rcd_mm.fitting.survey import Survey, audit_csv, survey, warn_of_findings
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.heads.kernel import KernelHead
from rcd_mm.osr.decision import Decision, Provenance
from rcd_mm.store.model_files import writing_model
from rcd_mm.store.model_folder import (
    AUDIT_FILE,
    FEATURES_FILE,
    FIT_FILES,
    Origin,
    model_id,
    read_features,
    require_model,
)
from rcd_mm.store.ownership import refuse_foreign
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data
from rcd_runtime.data.samples import Partition, Sample
from rcd_runtime.scan import find_images
from rcd_runtime.utils.constants import UNKNOWN, UNKNOWN_NAME
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log
from rcd_runtime.utils.tabular import read_table

_REFIT = "Fit it again on the old and the new photos together: rcd fit DATA --out NEW."


@dataclass(frozen=True)
class ClassChange:
    """One class before and after an update. Its figures are None where it is absent or could not be measured."""

    name: str
    photos_before: int
    photos_after: int
    before: ClassFigures | None
    after: ClassFigures | None


@dataclass(frozen=True)
class Update:
    """The new model, and what changed."""

    model: Model
    before: Assessment
    after: Assessment
    classes: list[ClassChange]
    """The new model's classes in their order, and then the removed ones."""
    added: int
    relabelled: int
    unchanged: int
    """Given photos that the model held already, under the same label."""
    left_out: int
    """Given photos that were unreadable, repeats, given under two labels, or plain strays."""
    junk_before: int
    junk_after: int
    """How many photos of no class each model learnt from."""
    needs_calibration: bool
    """Whether photos that the old model had not trained on set its threshold, and none set the new one's."""
    notes: list[str]
    """The warnings that were logged."""


def update(
    model: str | Path,
    data: Data | None = None,
    *,
    out: str | Path,
    remove: str | Iterable[str] = (),
    split: str | Path | None = None,
    background: str | Path | None = None,
    keep_all: bool | None = None,
    accept: float | None = None,
    max_error: float | None = None,
    overwrite: bool = False,
    device: str | None = None,
    columns: Columns = None,
) -> Update:
    """Add the photos in `data` to a model, drop the classes in `remove`, and save the result in `out`.

    The arguments are the options of `rcd update`. The old photos are not needed. A photo that the model holds already
    takes the label that `data` gives it. `keep_all`, `accept` and `max_error` are the old model's by default.
    """
    source, folder = Path(model).expanduser(), Path(out).expanduser()
    remove = [remove] if isinstance(remove, str) else list(remove)
    require_model(source)
    if not remove and all(each is None for each in (data, background, accept, max_error)):
        raise RCDError("There is nothing to change. Name DATA with photos to add, or a class to --remove.")
    # The model is read under the lock, or an update in place could replace a newer one.
    with writing_model(folder, overwrite), _collecting_warnings() as notes:
        refuse_foreign(folder, FIT_FILES)
        classifier, description = load_classifier(source, device)
        stored = StoredFeatures.read(source, description)
        if (obstacle := _obstacle(classifier, source, description, stored is not None)) or stored is None:
            raise RCDError(obstacle)
        predictor, old = Predictor(classifier), classifier.decision
        promise, removed = _promise(old, accept, max_error), classes_to_remove(remove, stored.classes)
        catalogue = None if data is None else list_with_warnings(data, columns)
        training, val = given_photos(catalogue, stored.classes, split, removed) if catalogue else ([], [])
        training += _junk_in(background)
        given, held = each_once(training, classifier.pipeline), stored.samples(_audited_paths(source))
        if training and not given:
            raise RCDError("None of the given photos can be used, so the model stays as it is.")
        merged = merge(predictor, held, given, removed)
        if len(merged.classes) < min(2, len(stored.classes)):
            raise RCDError(f"A model needs at least two classes, and this update would leave {len(merged.classes)}.")
        held_out = _held_out(predictor, val, merged)

        was_exact, seed = bool(old.threshold and old.threshold.exact), description["record"].get("seed") or 0
        strays = classifier.provenance.stray_images
        if was_exact:  # Figures on other photos could not be compared with the new ones.
            found = _surveyed(predictor, stored.classes, held, stored, keep_all=True)
            _decide(
                predictor,
                found,
                _of_classes(held_out, stored.classes),
                CalibrationTargets(usual=usual_level(old.threshold)),
                seed,
            )
        before = _assessment(classifier)
        keep_all = stored.keep_all if keep_all is None else keep_all
        found = _surveyed(predictor, merged.classes, merged.photos, stored, keep_all, len(merged.photos) - merged.added)
        of_given = [each for each in found.findings if found.samples[each.row].key() in given]
        warn_of_findings(replace(found, findings=of_given), merged.classes)
        classifier.provenance = Provenance(stray_images=_all_strays(strays, found))
        _decide(predictor, found, held_out, promise, seed)
        _save(classifier, description, found, folder)

        needs_calibration = was_exact and not held_out
        if needs_calibration:
            log.warning(
                "The old model was calibrated on photos that it had not trained on, and that does not carry over: the "
                f"new threshold rests on the training photos. Calibrate it again: rcd calibrate {folder} DATA."
            )
        after, sizes = (
            _assessment(classifier),
            [Counter(each.label_name for each in part) for part in (held, found.kept)],
        )
        return Update(
            Model(folder, device),
            before,
            after,
            _changes([*dict.fromkeys(merged.classes + stored.classes)], sizes, before, after),
            added=merged.added - len(found.strays),
            relabelled=merged.relabelled,
            unchanged=merged.unchanged,
            left_out=len(training) - len(given) + len(found.strays),
            junk_before=sizes[0][UNKNOWN_NAME],
            junk_after=sizes[1][UNKNOWN_NAME],
            needs_calibration=needs_calibration,
            notes=notes,
        )


def why_not_updatable(model: Model) -> str | None:
    """Why `update` would refuse this model and what to do instead, or None if it can be updated."""
    has_features = read_features(model.folder, model.description) is not None
    return _obstacle(model.classifier, model.folder, model.description, has_features)


def _obstacle(model: OpenSetClassifier, folder: Path, description: dict[str, Any], has_features: bool) -> str | None:
    if not isinstance(model.head, KernelHead):
        return (
            f"The model in {folder} is a trained network, which cannot be updated. {_REFIT} With the default method, "
            "the result can be."
        )
    if not has_features and "features_crc32" in description:
        return f"{folder} lacks the {FEATURES_FILE} that was written with the model. Copy that file there. Or: {_REFIT}"
    if not has_features:
        return f"The model in {folder} was saved without its training features, so it cannot be updated. {_REFIT}"
    if model.score_needs_images(model.decision.score):
        return (
            f"The score {model.decision.score.name} needs the old photos themselves, so the model cannot be updated. "
            f"{_REFIT}"
        )
    return None


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    """Yield a list of what this thread warns of. A handler would keep Python from printing them, so a filter looks."""
    warnings, thread = list[str](), threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.WARNING:
            warnings.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield warnings
    finally:
        log.removeFilter(note)


def _promise(old: Decision, accept: float | None, max_error: float | None) -> CalibrationTargets:
    cap = old.error_cap.max_error if max_error is None and old.error_cap else max_error
    rule = old.threshold.rule if old.threshold else CalibrationTargets.rule
    return CalibrationTargets(accept, rule, None if cap == NO_CAP else cap, usual_level(old.threshold))


def _junk_in(folder: str | Path | None) -> list[Sample]:
    if folder is None:
        return []
    if not (paths := find_images([Path(folder).expanduser()])):
        raise RCDError(f"There are no images in {folder}.")
    return [Sample(path, path) for path in paths]


def _audited_paths(folder: Path) -> dict[int, str]:
    """Where the old audit found its photos, by their keys. It only serves the new audit, so it may be missing."""
    with suppress(ValueError):
        rows = read_table(folder / AUDIT_FILE, ("path", "key"))
        return {int(row["key"], 16): row["path"] for row in rows if Path(row["path"]).is_absolute()}
    return {}


def _held_out(predictor: Predictor, val: Sequence[Sample], merged: Merged) -> list[EncodedSample]:
    """The photos of `val/` that are not trained on, if they show every class. They then set the threshold."""
    trained_on = {photo.key() for photo in merged.photos}
    fresh = [
        each
        for key, each in each_once(val, predictor.model.pipeline).items()
        if key not in trained_on and each.label_name in merged.classes
    ]
    if missing := set(merged.classes) - {sample.label_name for sample in fresh}:
        if val:
            log.warning(
                f"val lacks {len(missing)} of the {len(merged.classes)} classes, so it is not used; the threshold is "
                "set from the training photos instead."
            )
        return []
    return numbered(encoded(predictor, fresh), merged.classes)


def _of_classes(photos: Sequence[EncodedSample], classes: Sequence[str]) -> list[EncodedSample]:
    return [photo for photo in numbered(photos, classes) if photo.label != UNKNOWN]


def _surveyed(
    predictor: Predictor,
    classes: list[str],
    photos: Sequence[EncodedSample],
    stored: StoredFeatures,
    keep_all: bool,
    old_photos: int = 0,
) -> Survey:
    """Fit the predictor's head to these photos. An old photo is never left out, since it could not be given again."""
    model = predictor.model
    assert isinstance(model.head, KernelHead)
    model.classes, model.head.num_classes = classes, len(classes)
    found = survey(predictor, photos, keep_all, range(old_photos), stored.blanks)
    model.head.adopt(found.head_fit.kernel.state)
    return found


def _decide(
    predictor: Predictor, found: Survey, held_out: Sequence[Sample], promise: CalibrationTargets, seed: int
) -> None:
    model = predictor.model
    model.decision = Decision(model.build_score(model.decision.score.spec()))
    known, junk = ([each for each in found.kept if (each.label == UNKNOWN) == is_junk] for is_junk in (False, True))
    try:
        calibrate_trained(
            predictor, Partition(model.classes, known, list(held_out), junk), promise, seed, found.head_fit
        )
    except RCDError as error:
        if promise.max_error is None:
            raise
        raise RCDError(f"{error} --max-error sets another cap for the new model, and 1 removes it.") from error


def _all_strays(earlier: torch.Tensor | None, found: Survey) -> torch.Tensor | None:
    keys = torch.cat([keys_of(found.strays), *([] if earlier is None else [earlier])]).unique()
    keys = keys[~torch.isin(keys, found.head_fit.table.keys)]
    return keys if len(keys) else None


def _assessment(model: OpenSetClassifier) -> Assessment:
    return assessment_of(model) or Assessment(NOT_MEASURED, not_measured=list(model.classes))


def _save(model: OpenSetClassifier, old: dict[str, Any], found: Survey, folder: Path) -> None:
    count, junk = len(model.classes), [photo for photo in found.kept if photo.label == UNKNOWN]
    config = old["model"] | {"head": old["model"]["head"] | {"num_classes": count}}
    method = old["record"]["method"] | ({"extra_data": True} if junk else {})
    record = old["record"] | {"method": method, "updated_from": model_id(old)}
    changed = {"model.head.num_classes": str(count), "background images": f'"{describe_images(keys_of(junk))}"'}
    files = {AUDIT_FILE: audit_csv(found, model.classes).encode(), FEATURES_FILE: found.features_file()}
    save_assessed(
        model, folder, Origin(config, record, old.get("recipe", {}) | changed), dict.fromkeys(FIT_FILES) | files
    )


def _changes(names: Sequence[str], sizes: Sequence[Counter[str]], *assessments: Assessment) -> list[ClassChange]:
    before, after = ({figures.name: figures for figures in each.classes} for each in assessments)
    return [ClassChange(name, sizes[0][name], sizes[1][name], before.get(name), after.get(name)) for name in names]
