"""The state of one review, which all of its tabs share: the photos, the decisions, and the model on show."""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path

from rcd_mm.apis.model import Model
from rcd_mm.apis.update import Update, update, why_not_updatable
from rcd_mm.fitting.additions import class_called
from rcd_mm.reviewing.answers import FairLock, Json, ModelAnswers, message_of
from rcd_mm.reviewing.decisions import DecisionsFile, Labels, clean_label
from rcd_mm.reviewing.photos import ReviewPhotos
from rcd_mm.store.model_files import holds_model, read_model_files
from rcd_mm.store.model_folder import FIT_FILES
from rcd_mm.store.ownership import locked, refuse_foreign
from rcd_runtime.data.catalogue import Catalogue
from rcd_runtime.data.names import loose_key, portable
from rcd_runtime.utils.constants import UNKNOWN_NAME
from rcd_runtime.utils.errors import RCDError


@dataclass(frozen=True)
class Change:
    photo: int
    label: str | None
    """None withdraws the decision."""
    only_if: list[str | None] | None = None
    """The labels that may be replaced. An undo names the one that it gave, and so spares another tab's work."""


def next_free_folder(model: Path) -> Path:
    """`birds-2` beside `birds`, or the first later number that is free."""
    stem, _, number = model.name.rpartition("-") if re.search(r".-\d{1,3}$", model.name) else (model.name, "", "1")
    folders = (model.with_name(f"{stem}-{each}") for each in count(int(number) + 1))
    return next(folder for folder in folders if not os.path.lexists(folder))


class ReviewSession:
    def __init__(
        self,
        model: Model,
        photos: ReviewPhotos,
        train: Catalogue | None,
        file: DecisionsFile,
        out: Path | None,
        overwrite: bool,
    ) -> None:
        self.photos, self.file, self._train = photos, file, train
        self._source, self._out, self._overwrite = Path(os.path.abspath(model.folder)), out, overwrite
        self._device = str(model.classifier.data_preprocessor.device)
        self._level = model.threshold and model.threshold.level
        self._model_lock, self._lock = FairLock(), threading.RLock()
        self.answers = ModelAnswers(1, model, photos, train, self._model_lock)
        self._revision, self._shown = 0, (Labels(), 0, 0, False)
        self._accept: float | None = None
        self._updating: threading.Thread | None = None
        self._updates = 0
        self.outcome: Json = {}
        """The figures of the latest update, or its error."""
        self.written: list[Path] = []

    def close(self) -> None:
        self._model_lock.shutdown(cancel_futures=True)  # Work that has begun, such as writing a model, is finished.
        if self._updating:
            self._updating.join()
        self.answers.is_abandoned = True
        for thread in self.answers.threads:
            thread.join()
        with suppress(RCDError):
            self.file.follow(self.photos.places_of)

    def status(self) -> Json:
        """The counters from which a tab sees what it must fetch again."""
        answers, fault = self.answers, None
        try:
            self._labels()
        except RCDError as error:
            fault = f"No decision can be saved until this is mended: {portable(str(error))}"
        is_updating = self._updating is not None and self._updating.is_alive()
        return {
            "model": answers.number,
            "task": answers.task(),  # Before "read", so that a finished reading is never sent with too few rows.
            "read": len(answers.read),
            "total": self.photos.new_photos,
            "has_matched": answers.has_matched,
            "error": answers.error,
            "decisions": self._revision,
            "decisions_error": fault,
            "update": {"number": self._updates, "state": "running" if is_updating else "over"},
        }

    def model(self) -> Json:
        answers = self.answers
        folder = os.path.abspath(answers.model.folder)
        texts = {
            "name": os.path.basename(folder),
            "folder": folder,
            "train": self._train and self._train.source,
            "decisions_file": str(self.file.path),
            "cannot_update": why_not_updatable(answers.model),
        }
        texts = {key: text and portable(text) for key, text in texts.items()}
        return {"model": answers.number, **answers.levels.figures, **texts}

    def _labels(self) -> Labels:
        """The file's labels. The revision rises whenever they, or the photos and classes that they refer to, change."""
        with self._lock:
            labels, (shown, *shown_with) = self.file.labels(), self._shown
            now = self.photos.identified, self.answers.number, self._knows_all_photos()
            if labels is not shown or tuple(shown_with) != now:
                self._spelled(list(labels.values()))  # It refuses a label that could mean two classes.
                self._revision, self._shown = self._revision + 1, (labels, *now)
            return labels

    def _knows_all_photos(self) -> bool:
        return self.answers.is_finished and self.answers.has_matched

    def _spelled(self, labels: Sequence[str]) -> dict[str, str]:
        """Each label as the model spells that class, or else as the first of these labels that is like it."""
        first_spelling = {loose_key(UNKNOWN_NAME): UNKNOWN_NAME}
        return {
            label: class_called(label, self.answers.model.classes) or first_spelling.setdefault(loose_key(label), label)
            for label in dict.fromkeys(labels)
        }

    def decisions(self) -> Json:
        """The label of every copy of each decided photo, and the decided photos that are not among the new ones."""
        with self._lock:
            labels, photos, others = self._labels(), self.photos, []
            if self._knows_all_photos():
                unseen = [key for key in labels if not any(map(self.answers.is_answered, photos.copies_with(key)))]
                places = self.file.places() if unseen else {}
                for key in (key for key in unseen if key in places):
                    photos.add_decided(key, places[key])
                    photo = photos.copies_with(key)[0]
                    others.append({"id": photo, "name": photos.names[photo]})
            spelled = self._spelled(list(labels.values()))
            pairs = [(photo, spelled[label]) for key, label in labels.items() for photo in photos.copies_with(key)]
            return {"revision": self._revision, "labels": pairs, "count": len(labels), "others": others}

    def decide(self, changes: Sequence[Change]) -> Json:
        """Save the changes, all or none. A decision is about a photo's contents, and so about all its copies."""
        cleaned = {label: clean_label(label) for label in {change.label for change in changes} if label is not None}
        with self._lock:
            with self.file.changing() as (labels, to_write):
                spelled, made = self._spelled([*labels.values(), *cleaned.values()]), []
                for change in changes:
                    label = None if change.label is None else spelled[cleaned[change.label]]
                    key = self.photos.key_of(change.photo)
                    was = spelled[labels[key]] if key in labels else None
                    if key not in to_write and (change.only_if is None or was in change.only_if):
                        to_write[key] = label, self.photos.paths[change.photo]
                        made.append({"photo": change.photo, "label": label, "was": was})
            return self.decisions() | {"changes": made}

    def start_update(self, level: float | None) -> int:
        """Begin to write the first model with every decision so far, so that one that was undone leaves no trace."""
        with self._lock:
            if self._updating and self._updating.is_alive():
                raise RCDError("A model is being written already. The page shows its answers when it is ready.")
            accept, has_decisions = level or self._accept, bool(self._labels())
            if not has_decisions and accept is None:
                raise RCDError("There is nothing to teach yet. Decide on some photos, or choose another level.")
            self._updates += 1
            self._updating = threading.Thread(target=self._update, args=(has_decisions, accept), daemon=True)
            self._updating.start()
            return self._updates

    def _update(self, has_decisions: bool, accept: float | None) -> None:
        out = self._out or next_free_folder(self._source)
        options = {"accept": accept, "overwrite": self._overwrite or out in self.written, "device": self._device}
        try:
            with suppress(RCDError):  # It spares `update` a search, and a read-only file may still be taught.
                self.file.follow(self.photos.places_of)
            if out in self.written and not self._overwrite:
                self._refuse_changes_in(out)
            data = self.file.path if has_decisions else None
            done = self._model_lock.run(update, self._source, data, out=out, keep_all=True, **options)
        except Exception as error:
            self.outcome = {"error": message_of(error)}
            return
        self.outcome, self._accept = _outcome_of(done) | {"level_before": self._level}, accept
        self.written.append(out)
        self.answers.is_abandoned = True
        self.answers = ModelAnswers(self.answers.number + 1, done.model, self.photos, self._train, self._model_lock)

    def _refuse_changes_in(self, out: Path) -> None:
        """The model that this review wrote is replaced only as long as nobody has worked on it."""
        with locked(out, overwrite=False):
            refuse_foreign(out, FIT_FILES)
            if holds_model(out) and read_model_files(out)[0].get("id") != self.answers.model.id:
                raise RCDError(f"The model in {out} was changed since. Move that away, or pass --overwrite.")


def _outcome_of(done: Update) -> Json:
    return asdict(replace(done, model=None)) | {  # type: ignore[arg-type]
        "folder": portable(str(done.model.folder)),
        "level": done.model.threshold and done.model.threshold.level,
        "notes": list(map(portable, done.notes)),
    }
