"""One model's answers for the album's photos. They are worked out in the background, and shown as they come."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rcd_mm.apis.discover import Grouper
from rcd_mm.apis.embedding import HashedOnce, embed, predictor_for
from rcd_mm.apis.explain import find_regions, score_percentile, verdict_in_words
from rcd_mm.apis.model import Model
from rcd_mm.apis.training_photos import TrainingPhotos
from rcd_mm.features.batches import BATCH_SIZE
from rcd_mm.features.stored import StoredFeatures
from rcd_mm.reviewing.album import Album, as_jpeg
from rcd_mm.reviewing.decisions import fits_in_a_row
from rcd_mm.reviewing.figures import Json, decision_at, evidence_of, figures_of, suspects_of
from rcd_mm.reviewing.turns import Turns, message_of
from rcd_runtime.data.catalogue import Catalogue
from rcd_runtime.data.names import portable
from rcd_runtime.data.samples import Sample
from rcd_runtime.prediction import Prediction
from rcd_runtime.utils.threads import batched

NEIGHBOURS = 6
_FIRST_CHUNK, _LARGEST_CHUNK = 64, 2048
_KEPT_PICTURES = 64


class Row(NamedTuple):
    photo: int
    prediction: Prediction
    vector: Tensor | None


class Reading:
    def __init__(self, number: int, model: Model, album: Album, train: Catalogue | None, turns: Turns) -> None:
        self.number, self.model, self.album = number, model, album
        self._train, self._turns = train, turns
        self.training = TrainingPhotos(model, train)
        self.rows: list[Row] = []
        """In the order in which they were read."""
        self._row_of: dict[int, Row] = {}
        self.error: str | None = None
        self.is_finished = self.has_matched = self.is_abandoned = False
        self._slow_start: tuple[float, int] | None = None
        self._grouping = threading.Lock()
        self._groups = lru_cache(8)(self._group)
        self.regions = lru_cache(_KEPT_PICTURES)(self._regions)
        self.threads = [
            threading.Thread(target=self._noting_faults, args=[work], daemon=True) for work in (self._read, self._match)
        ]
        for thread in self.threads:
            thread.start()

    def _noting_faults(self, work: Callable[[], None]) -> None:
        try:
            work()
        except CancelledError:
            pass
        except Exception as error:
            self.error = message_of(error)

    def _read(self) -> None:
        """Answer for the photos whose features are cached, and then, a batch at a time, for the others."""
        cache, classifier = predictor_for(self.model).cache, self.model.classifier
        cache_is_enough = not classifier.score_needs_images(classifier.decision.score)
        start, size, slow = 0, _FIRST_CHUNK, list[tuple[int, HashedOnce]]()
        while start < self.album.new_photos and not self.is_abandoned:
            stop = min(start + size, self.album.new_photos)
            samples, quick = list(map(HashedOnce, self.album.paths[start:stop])), list[tuple[int, HashedOnce]]()
            held = self._turns.run(cache.holds, samples, classifier.pipeline)
            for photo, is_held in zip(enumerate(samples, start), held, strict=True):
                (quick if is_held and cache_is_enough else slow).append(photo)
            self._answer(quick)
            if not self.rows:  # Something to look at, while the rest are hashed.
                self._answer(slow[:BATCH_SIZE])
                del slow[:BATCH_SIZE]
            start, size = stop, min(4 * size, _LARGEST_CHUNK)
        self._slow_start = time.monotonic(), len(self.rows)
        for batch in batched(slow, BATCH_SIZE):
            self._answer(batch)
        self.is_finished = True

    def _answer(self, photos: Sequence[tuple[int, HashedOnce]]) -> None:
        if not photos or self.is_abandoned:
            return
        looked = self._turns.run(embed, self.model, [sample for _, sample in photos])
        rows = []
        for (photo, _), prediction, vector, key in zip(
            photos, looked.predictions, looked.vectors, looked.keys, strict=True
        ):
            if key is not None and not prediction.error and not fits_in_a_row(path := self.album.paths[photo]):
                prediction = Prediction(path, error=f"A CSV file cannot hold the name {path!r}. Rename the file.")
            if key is not None and not prediction.error:
                self.album.identify(photo, key)
            rows.append(Row(photo, prediction, None if prediction.error else vector))
        self._row_of |= {row.photo: row for row in rows}
        self.rows += rows

    def _match(self) -> None:
        top = os.path.join(self._train.source, "") if self._train else ""
        for key, path in self.training.paths.items():
            # A box has a key of its own, and a decision could name only its whole file.
            if not self.is_abandoned and fits_in_a_row(path) and Sample(path).key() == key:
                self.album.identify(self.album.add(path, path.removeprefix(top)), key)
        self.has_matched = True

    def task(self) -> Json | None:
        """How far the reading has come, or None once it is over."""
        if self.is_finished or self.error:
            return None
        done, total, seconds_left = len(self.rows), self.album.new_photos, 0.0
        if self._slow_start and done > self._slow_start[1]:
            seconds_left = (time.monotonic() - self._slow_start[0]) / (done - self._slow_start[1]) * (total - done)
        return {"text": "Reading the photos", "done": done, "total": total, "seconds_left": seconds_left}

    @cached_property
    def figures(self) -> Json:
        return figures_of(self.model)

    @cached_property
    def _learnt(self) -> dict[int, int]:
        """By its key, the label of each photo whose features the model stores."""
        stored = StoredFeatures.read(self.model.folder, self.model.description)
        return dict(zip(stored.table.keys.tolist(), stored.table.labels.tolist(), strict=True)) if stored else {}

    def answers(self, start: int) -> Json:
        """The rows from `start` on. Those of readable photos are columns."""
        rows = self.rows[start:]
        good, index = (
            [row for row in rows if not row.prediction.error],
            {name: at for at, name in enumerate(self.model.classes)},
        )
        photos: dict[str, list[Any]] = {
            "id": [row.photo for row in good],
            "name": [self.album.names[row.photo] for row in good],
            "best": [[index[name] for name in row.prediction.candidates] for row in good],
            "score": [row.prediction.score for row in good],
            "confidence": [row.prediction.confidence for row in good],
            "learnt": [self._learnt.get(self.album.key_of(row.photo) or 0) for row in good],
        }
        unreadable = [portable(row.prediction.error) for row in rows if row.prediction.error]
        return {"model": self.number, "end": start + len(rows), "photos": photos, "unreadable": unreadable}

    def training_side(self) -> Json:
        suspects = suspects_of(self.model, self.album)
        evidence = evidence_of(self.model, self.album)
        return {
            "model": self.number,
            "has_audit": suspects is not None,
            "suspects": suspects or [],
            "evidence": evidence,
        }

    def groups(self, level: float | None) -> Json:
        """The photos that are rejected at this level, and that the model has not learnt, by group."""
        with self._grouping:
            return self._groups(decision_at(self.model, level).threshold_value, len(self.rows))

    @cached_property
    def _grouper(self) -> Grouper:
        return self._turns.run(Grouper, self.model, self._train)

    def _group(self, threshold: float | None, count: int) -> Json:
        rejected = {
            row.photo: row.vector
            for row in sorted(self.rows[:count], key=lambda row: row.photo)
            if row.vector is not None and threshold is not None and (row.prediction.score or 0) < threshold
            if self.album.key_of(row.photo) not in self._learnt
        }
        photos = list(rejected)
        found = self._grouper.groups(torch.stack(list(rejected.values()))) if rejected else []
        groups = [[photos[row] for row in group.rows] for group in found]
        return {
            "groups": [each for each in groups if len(each) > 1],
            "alone": [each[0] for each in groups if len(each) == 1],
        }

    def explanation(self, photo: int) -> Json:
        """Why a photo is answered so. A training photo gets only its neighbours, since the model has seen it."""
        row, key = self._row_of.get(photo), self.album.key_of(photo)
        is_new = row is not None and key not in self._learnt
        vector = row.vector if row else self._turns.run(embed, self.model, [self.album.paths[photo]]).vectors[0]
        nearest = []
        if vector is not None and self._learnt:
            nearest = self.training.nearest(vector, NEIGHBOURS + 1)
        elif vector is not None and self.is_finished:  # This may run the backbone over all training photos.
            nearest = self._turns.run(self.training.nearest, vector, NEIGHBOURS + 1)
        neighbours = [
            {"id": self.album.with_key(each.key), "label": each.label, "similarity": each.similarity}
            for each in nearest
            if each.key != key
        ]
        return {
            "words": verdict_in_words(self.model, row.prediction) if row and is_new else None,
            "percentile": score_percentile(self.model, row.prediction.score) if row and is_new else None,
            "neighbours": neighbours[:NEIGHBOURS],
        }

    def _regions(self, photo: int) -> bytes:
        return as_jpeg(self._turns.run(find_regions, self.model, self.album.paths[photo]).overlay())
