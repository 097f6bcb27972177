"""One gradient-free float32 pass over a data set, shared among the ranks and gathered on all of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from mmengine.dist import all_gather_object, get_dist_info
from torch import Tensor

from rcd_mm.engine.feature_cache import cached_vectors
from rcd_mm.engine.images import BATCH_SIZE, Preprocessing, Sample, batched, prefetched, stack_pixels
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.outputs import Outputs
from rcd_mm.progress import track

Columns = dict[str, Tensor]
_VECTORS_AT_ONCE = 1024


def samples_of(dataset: Any) -> list[Sample]:
    return [dataset.get_data_info(index) for index in range(len(dataset))]


def labels_of(samples: Sequence[Sample]) -> Tensor:
    return torch.tensor([sample["gt_label"] for sample in samples], dtype=torch.long)


def over_ranks(work: Callable[[Sequence[Sample]], Columns], samples: Sequence[Sample]) -> Columns:
    """`work` on each rank's stretch of the samples, joined in order."""
    rank, ranks = get_dist_info()
    own = samples[len(samples) * rank // ranks : len(samples) * (rank + 1) // ranks]
    parts = [part for part in all_gather_object(work(own) if own else {}) if part]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _inputs(model: OpenSetClassifier, samples: Sequence[Sample], needs_images: bool) -> Iterator[Tensor]:
    preprocessor = model.data_preprocessor
    if model.frozen_backbone and not needs_images:
        yield from map(
            preprocessor.cast_data, cached_vectors(model, samples, model.pipeline)[:, 0].split(_VECTORS_AT_ONCE)
        )
        return
    images = track(prefetched(Preprocessing(model.pipeline), samples), "Reading images", len(samples))
    for batch in batched(images, BATCH_SIZE):
        yield preprocessor.normalise(stack_pixels(batch))


def collect(
    model: OpenSetClassifier,
    samples: Sequence[Sample],
    compute: Callable[[Tensor], Columns],
    needs_images: bool = False,
) -> Columns:
    """What `compute` makes of each batch of inputs, which are cached vectors where those are enough."""

    def work(own: Sequence[Sample]) -> Columns:
        columns = defaultdict(list)
        for inputs in _inputs(model, own, needs_images):
            for name, values in compute(inputs).items():
                columns[name].append(values.cpu())
        return {name: torch.cat(values) for name, values in columns.items()}

    model.eval()
    with torch.no_grad():
        return over_ranks(work, samples)


def collect_outputs(model: OpenSetClassifier, samples: Sequence[Sample]) -> Outputs:
    def compute(inputs: Tensor) -> Columns:
        outputs = model.infer(inputs).outputs
        return {"features": outputs.features, "logits": outputs.logits}

    return Outputs(**collect(model, samples, compute))
