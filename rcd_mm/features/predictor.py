"""One gradient-free float32 pass of a model over samples, shared among the ranks and gathered on all of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import torch
from mmengine.dist import all_gather_object, get_dist_info
from torch import Tensor

from rcd_mm.features.batches import BATCH_SIZE, Preprocessing, read_in_batches
from rcd_mm.features.cache import FeatureCache
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.answers import BEST_CLASSES, Answers
from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores import Score
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.progress import track

Columns = dict[str, Tensor]
_VECTORS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class EncodedSample(Sample):
    """A photo that a frozen backbone has read already, so its file is not needed. `source` is "" if it is not known."""

    vector: Tensor
    stored_key: int
    group_key: int

    def key(self) -> int:
        return self.stored_key


def labels_of(samples: Sequence[Sample]) -> Tensor:
    return torch.tensor([sample.label for sample in samples], dtype=torch.long)


def keys_of(samples: Sequence[Sample]) -> Tensor:
    return torch.tensor([sample.key() for sample in samples], dtype=torch.long)


def over_ranks(work: Callable[[Sequence[Sample]], Columns], samples: Sequence[Sample]) -> Columns:
    """Do `work` on each rank's stretch of the samples, and join the results in order."""
    rank, ranks = get_dist_info()
    own = samples[len(samples) * rank // ranks : len(samples) * (rank + 1) // ranks]
    parts = [part for part in all_gather_object(work(own) if own else {}) if part]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class Predictor:
    """Runs a model over samples, from cached vectors where its backbone is frozen and those are enough."""

    def __init__(self, model: OpenSetClassifier) -> None:
        self.model = model
        self.cache = FeatureCache(model)

    def collect(
        self, samples: Sequence[Sample], compute: Callable[[Tensor], Columns], needs_images: bool = False
    ) -> Columns:
        """What `compute` makes of each batch of inputs, joined on the CPU."""

        def work(own: Sequence[Sample]) -> Columns:
            columns = defaultdict(list)
            for inputs in self._inputs(own, needs_images):
                for name, values in compute(inputs).items():
                    columns[name].append(values.cpu())
            return {name: torch.cat(values) for name, values in columns.items()}

        self.model.eval()
        with torch.no_grad():
            return over_ranks(work, samples)

    def vectors(self, samples: Sequence[Sample], cached: bool = False) -> Tensor:
        """The backbone's N x d vectors. `cached` uses the cache also for a backbone that is yet to be trained."""
        if cached:
            self.model.eval()
            columns = over_ranks(lambda own: {"vectors": self._cached_vectors(own)}, samples)
            return columns["vectors"]
        return self.collect(samples, lambda inputs: {"vectors": self.model.encode(inputs)[0]})["vectors"]

    def outputs(self, samples: Sequence[Sample]) -> Outputs:
        """The head's features and logits."""

        def compute(inputs: Tensor) -> Columns:
            outputs = self.model.infer(inputs)
            return {"features": outputs.features, "logits": outputs.logits}

        return Outputs(**self.collect(samples, compute))

    def answers(self, samples: Sequence[Sample], scores: Sequence[Score]) -> dict[str, Answers]:
        """By the name of each score, its values with each image's best classes."""
        columns = self.scores(samples, scores)
        return {
            each.name: Answers(columns[each.name], columns["best_classes"], columns["best_logits"]) for each in scores
        }

    def scores(self, samples: Sequence[Sample], scores: Sequence[Score], feature_rows: Collection[int] = ()) -> Columns:
        """From one pass: each image's "closest", "best_classes" and "best_logits", and each score under its name.

        In one process, "features" holds the head's and any counterfactual features of the images in `feature_rows`.
        """
        model, is_wanted = self.model, map(set(feature_rows).__contains__, count())

        def compute(inputs: Tensor) -> Columns:
            outputs, pool = model.trace(inputs)
            columns = {score.name: model.known_scores(score, inputs, outputs) for score in scores}
            kept = torch.tensor(list(islice(is_wanted, len(inputs))), device=inputs.device)
            features = torch.stack([outputs.features, *pool], dim=1)[kept]
            logits, classes = outputs.logits.sort(dim=1, descending=True, stable=True)
            best = {"best_classes": classes[:, :BEST_CLASSES].clone(), "best_logits": logits[:, :BEST_CLASSES].clone()}
            return {"closest": classes[:, 0].clone(), "features": features, **best, **columns}

        return self.collect(samples, compute, any(map(model.score_needs_images, scores)))

    def probe(self, samples: Sequence[Sample], score: Score, most: int) -> Tensor:
        """`FitData.probe`, on known samples that are evenly spread."""
        model, known = self.model, [sample for sample in samples if sample.label != UNKNOWN]

        def compute(inputs: Tensor) -> Columns:
            values = model.probe(score, inputs, model.infer(inputs)).head_score
            assert values is not None
            return {"values": values}

        return self.collect(known[:: math.ceil(len(known) / most)], compute, needs_images=True)["values"]

    def each_score(self, samples: Sequence[Sample], scores: Sequence[Score]) -> tuple[list[int], list[Tensor]]:
        """From one pass: the closest classes, and the values of each score, of which several may share a name."""
        model = self.model

        def compute(inputs: Tensor) -> Columns:
            outputs = model.infer(inputs)
            values = {str(place): model.known_scores(score, inputs, outputs) for place, score in enumerate(scores)}
            return {"closest": outputs.logits.argmax(1), **values}

        columns = self.collect(samples, compute, any(map(model.score_needs_images, scores)))
        return columns.pop("closest").tolist(), list(columns.values())

    def _cached_vectors(self, samples: Sequence[Sample]) -> Tensor:
        at_hand = [sample.vector for sample in samples if isinstance(sample, EncodedSample)]
        if len(at_hand) == len(samples):
            return torch.stack(at_hand)
        return self.cache.vectors(samples, self.model.pipeline)[:, 0]

    def _inputs(self, samples: Sequence[Sample], needs_images: bool) -> Iterator[Tensor]:
        model, preprocessor = self.model, self.model.data_preprocessor
        if model.frozen_backbone and not needs_images:
            return map(preprocessor.cast_data, self._cached_vectors(samples).split(_VECTORS_AT_ONCE))
        batches = read_in_batches(Preprocessing(model.pipeline), map(Sample.info, samples))
        batches_to_read = math.ceil(len(samples) / BATCH_SIZE)
        return (preprocessor.normalise(batch.pixels()) for batch in track(batches, "Reading images", batches_to_read))
