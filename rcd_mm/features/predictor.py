"""One gradient-free float32 pass of a model over samples, shared among the ranks and gathered on all of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import torch
from mmengine.dist import all_gather_object, get_dist_info
from torch import Tensor

from rcd_mm.features.batches import Preprocessing, stack_pixels
from rcd_mm.features.cache import FeatureCache
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.answers import BEST_CLASSES, Answers
from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores import Score
from rcd_runtime.data.samples import Sample
from rcd_runtime.images.batches import BATCH_SIZE, read_in_batches
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.progress import track

Columns = dict[str, Tensor]
VECTORS_AT_ONCE = 1024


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
            return over_ranks(lambda own: {"vectors": self._cached_vectors(own)}, samples)["vectors"]
        return self.collect(samples, lambda inputs: {"vectors": self.model.encode(inputs)[0]})["vectors"]

    def outputs(self, samples: Sequence[Sample]) -> Outputs:
        """The head's features and logits."""

        def compute(inputs: Tensor) -> Columns:
            outputs = self.model.infer(inputs)
            return {"features": outputs.features, "logits": outputs.logits}

        return Outputs(**self.collect(samples, compute))

    def answers(self, samples: Sequence[Sample], scores: Sequence[Score]) -> list[Answers]:
        """From one pass: the values of each score, with each image's best classes."""
        return self.answers_and_features(samples, scores, ())[0]

    def answers_and_features(
        self, samples: Sequence[Sample], scores: Sequence[Score], rows: Collection[int]
    ) -> tuple[list[Answers], Tensor]:
        """`answers` and, in one process, the head's and any counterfactual features of the images in `rows`."""
        model, is_wanted = self.model, map(set(rows).__contains__, count())

        def compute(inputs: Tensor) -> Columns:
            outputs, pool = model.trace(inputs)
            values = {str(place): model.known_scores(score, inputs, outputs) for place, score in enumerate(scores)}
            kept = torch.tensor(list(islice(is_wanted, len(inputs))), device=inputs.device)
            features = torch.stack([outputs.features, *pool], dim=1)[kept]
            ranked = outputs.logits.sort(dim=1, descending=True, stable=True)
            logits, classes = (each[:, :BEST_CLASSES].clone() for each in ranked)
            return {"features": features, "classes": classes, "logits": logits, **values}

        columns = self.collect(samples, compute, any(map(model.score_needs_images, scores)))
        features, classes, logits = map(columns.pop, ("features", "classes", "logits"))
        return [Answers(values, classes, logits) for values in columns.values()], features

    def probe(self, samples: Sequence[Sample], score: Score, most: int) -> Tensor:
        """`FitData.probe`, on known samples that are evenly spread."""
        model, known = self.model, [sample for sample in samples if sample.label != UNKNOWN]

        def compute(inputs: Tensor) -> Columns:
            values = model.probe(score, inputs, model.infer(inputs)).head_score
            assert values is not None
            return {"values": values}

        return self.collect(known[:: math.ceil(len(known) / most)], compute, needs_images=True)["values"]

    def _cached_vectors(self, samples: Sequence[Sample]) -> Tensor:
        files = [sample for sample in samples if not isinstance(sample, EncodedSample)]
        if len(files) == len(samples):
            return self.cache.vectors(samples, self.model.pipeline)[:, 0]
        read = iter(self._cached_vectors(files) if files else ())
        return torch.stack([each.vector if isinstance(each, EncodedSample) else next(read) for each in samples])

    def _inputs(self, samples: Sequence[Sample], needs_images: bool) -> Iterator[Tensor]:
        model, preprocessor = self.model, self.model.data_preprocessor
        if model.frozen_backbone and not needs_images:
            return map(preprocessor.cast_data, self._cached_vectors(samples).split(VECTORS_AT_ONCE))
        batches = read_in_batches(Preprocessing(model.pipeline), map(Sample.info, samples))
        tracked = track(batches, "Reading images", math.ceil(len(samples) / BATCH_SIZE))
        return (preprocessor.normalise(stack_pixels(batch.whole())) for batch in tracked)
