"""The features and logits of any `torch.nn.Module` that classifies. The module is left as it was."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchvision.datasets import ImageFolder

from rcd_mm.fitting.scorer import TRAINING
from rcd_mm.interop.arrays import PARTS
from rcd_mm.models.precision import true_float32
from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores import Score
from rcd_runtime.images.batches import BATCH_SIZE
from rcd_runtime.utils.constants import ALL_TIERS, UNKNOWN
from rcd_runtime.utils.errors import RCDError, suggest
from rcd_runtime.utils.progress import track

Loader = Iterable[Any] | Dataset
_NO_TIER = ""


class ModuleOutputs:
    """Runs a user's classifier over their loaders. It is the `Network` of a `Scorer`.

    Args:
        module: Maps a batch of images to logits.
        loaders: By the keys of `PARTS`.
        unknown: More test images, which are all unknown: a loader, or one for each tier.
        layer: The name of the submodule whose input is the features. None finds the last linear layer.
        std: Each channel's standard deviation in the loaders' normalisation.
    """

    def __init__(
        self,
        module: nn.Module,
        loaders: Mapping[str, Loader | None],
        unknown: Loader | Mapping[str, Loader] | None,
        layer: str | None,
        std: Sequence[float] | None,
    ) -> None:
        named = dict(module.named_modules())
        if layer is not None and layer not in named:
            raise RCDError(f"The model has no submodule {layer!r}.{suggest(layer, named)}")
        if loaders["test"] is None:
            raise RCDError("A model needs test=, a loader of labelled test images.")
        # Replicas would each see a part of the batch.
        is_replicated = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        self.module = module.get_submodule("module") if is_replicated else module
        self.last = None if layer is None else named[layer]
        self.std = torch.tensor([1.0] if std is None else list(map(float, std)))
        self.loaders = {PARTS[part]: {_NO_TIER: each} for part, each in loaders.items() if each is not None}
        if unknown is not None:
            self.loaders[PARTS["test"]] |= unknown if isinstance(unknown, Mapping) else {ALL_TIERS: unknown}
        self.logits: dict[str, Tensor] = {}

    def arrays(self) -> dict[str, Any]:
        """The input of `scorer_of`, from one pass over each loader."""
        batches, names = defaultdict[str, list[Tensor]](list), defaultdict[str, list[str]](list)
        with self._evaluating():
            for part in (part for part in PARTS if PARTS[part] in self.loaders):
                for images, labels, tier, ids in self._batches(PARTS[part]):
                    features, logits, _ = _on_cpu(self._outputs(images))
                    found = {"logits": logits, "labels": labels} | ({"features": features} if features.numel() else {})
                    for column, values in found.items():
                        batches[f"{part}_{column}"].append(values)
                    if part == "test":
                        names["test_tiers"] += [tier] * len(logits)
                        names["test_ids"] += ids
        arrays: dict[str, Any] = {key: torch.cat(batches.pop(key)) for key in list(batches)}
        self.logits = {own: arrays[f"{part}_logits"] for part, own in PARTS.items() if own in self.loaders}
        if isinstance(self.last, nn.Linear) and self.last.in_features == arrays["test_features"].shape[1]:
            arrays |= {"weight": self.last.weight, "bias": self.last.bias}
        return arrays | {key: each for key, each in names.items() if len(each) == len(arrays["test_logits"])}

    def probe(self, score: Score, most: int) -> Tensor:
        step = -(-len(self.logits[TRAINING]) // most)
        reactions = [outputs.head_score for outputs in self._probed(score, TRAINING, step)]
        return torch.cat([each for each in reactions if each is not None])

    def values(self, score: Score, part: str) -> Tensor:
        return torch.cat([score(outputs) for outputs in self._probed(score, part)])

    def _probed(self, score: Score, part: str, step: int = 1) -> list[Outputs]:
        """`Score.probe` of every `step`-th image. Training images of no class are passed over."""
        changed = RCDError(
            f"The score {score.name!r} reads the images again, and they have changed. "
            "Give a loader that can be read twice, and that has no random augmentation."
        )
        probed, start, first_pass = [], 0, self.logits[part]
        with self._evaluating():
            for images, labels, *_ in self._batches(part):
                rows = torch.arange(start, start := start + len(images))
                chosen = (rows % step == 0) & ((labels >= 0) | (part != TRAINING))
                if start > len(first_pass):
                    raise changed
                if chosen.any():
                    outputs, expected = self._outputs(images[chosen]), first_pass[rows[chosen]]
                    if (outputs.logits.cpu() - expected).abs().max() > 0.02 * expected.abs().max():
                        raise changed
                    probed.append(_on_cpu(score.probe(self._outputs, images[chosen], outputs, self.std)))
        if start < len(first_pass):
            raise changed
        return probed

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {each: each.training for each in self.module.modules()}
        # A loader draws a seed whenever it starts.
        with torch.no_grad(), torch.random.fork_rng(devices=[]), true_float32(self._like().device):
            try:
                self.module.eval()
                yield
            finally:
                self.module.train(modes[self.module])
                for each, mode in modes.items():
                    each.training = mode

    def _like(self) -> Tensor:
        """A tensor with the module's device and precision."""
        return next((each for each in self.module.parameters() if each.is_floating_point()), torch.zeros(0))

    def _batches(self, part: str) -> Iterator[tuple[Tensor, Tensor, str, list[str]]]:
        """Each batch's images, labels, tier and any ids."""
        like = self._like()
        for tier, loader in self.loaders[part].items():
            images, what = None, f"loader of {f'the tier {tier!r}' if tier else part.replace('_', '-')} images"
            for batch in track(_in_order(loader), "Reading images"):
                images, *rest = batch if isinstance(batch, list | tuple) else [batch]
                if not (isinstance(images, Tensor) and (tier or (rest and isinstance(rest[0], Tensor)))):
                    kinds = ", ".join(type(each).__name__ for each in (images, *rest))
                    raise RCDError(f"The {what} must give (images, labels), as two tensors; got ({kinds}).")
                labels = torch.full((len(images),), UNKNOWN) if tier else rest[0].cpu().flatten()
                third = rest[1] if len(rest) > 1 and isinstance(rest[1], list | tuple) else ()
                ids = [each for each in third if isinstance(each, str)]
                yield images.to(like if images.is_floating_point() else like.device), labels, tier, ids
            if images is None:
                raise RCDError(f"The {what} gives no batch. If it is a generator, it may have been used up.")

    def _outputs(self, images: Tensor) -> Outputs:
        calls: list[tuple[nn.Module, Tensor, Any]] = []

        def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
            if inputs and (layer is self.last or output.ndim == 2):
                calls.append((layer, inputs[0], output))

        linear = (each for each in self.module.modules() if isinstance(each, nn.Linear))
        with ExitStack() as hooks:
            for layer in linear if self.last is None else [self.last]:
                hooks.enter_context(layer.register_forward_hook(note))
            output = self.module(images)
        logits = getattr(output, "logits", output)
        if not (isinstance(logits, Tensor) and logits.ndim == 2 and len(logits) == len(images)):
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise RCDError(f"The model must return a row of logits an image; got {got}. Wrap it in one that does.")
        if exact := [call for call in calls if _are_logits_of(call[2], logits)]:
            self.last, features, logits = exact[-1]
        elif others := [call for call in calls if call[0] is self.last or call[2].shape == logits.shape]:
            self.last, features, _ = others[-1]
        elif self.last is None:
            return Outputs(logits[:, :0], logits)
        else:
            raise RCDError(f"The model did not run its {type(self.last).__name__} on features. Name another layer.")
        return Outputs(_vectors(features).reshape(len(logits), -1), logits)


def require_one_numbering(loaders: Mapping[str, Loader | None], classes: Sequence[str] | None) -> None:
    """Each `ImageFolder` numbers the folders that it finds, so one folder more or less shifts the labels after it."""
    numberings = {} if classes is None else {"classes": {name: place for place, name in enumerate(classes)}}
    for part, loader in loaders.items():
        data = loader.dataset if isinstance(loader, DataLoader) else loader
        if isinstance(data, ImageFolder) and data.target_transform is None:
            numberings[part] = data.class_to_idx
    for (one, ours), (other, theirs) in combinations(numberings.items(), 2):
        if name := next((name for name in ours if theirs.get(name, ours[name]) != ours[name]), None):
            raise RCDError(
                f"The class {name!r} is number {ours[name]} in {one} and {theirs[name]} in {other}. Give each part "
                "the same class folders, or a target_transform to the logits' numbers, with -1 for unknown classes."
            )


def _vectors(features: Tensor) -> Tensor:
    """A map's mean over its places. Its channels come last in networks such as Swin."""
    if features.ndim != 4:
        return features
    return features.mean((1, 2) if features.shape[1] == features.shape[2] != features.shape[3] else (2, 3))


def _are_logits_of(own: Any, output: Tensor) -> bool:
    """Whether a layer's `own` output is the model's, apart from a last softmax."""
    if not (isinstance(own, Tensor) and own.shape == output.shape):
        return False
    return any(torch.allclose(each.to(output), output) for each in (own, own.softmax(1), own.log_softmax(1)))


def _on_cpu(outputs: Outputs) -> Outputs:
    def moved(part: Tensor) -> Tensor:
        return part.detach().to("cpu", torch.promote_types(part.dtype, torch.float32), copy=True)

    return Outputs(*(part if part is None else moved(part) for part in outputs))  # type: ignore[arg-type]


def _in_order(loader: Any) -> Iterable[Any]:
    """Batches that are neither shuffled nor cut short, so that an image has the same row for every model."""
    if isinstance(loader, Dataset):
        return DataLoader(loader, BATCH_SIZE)
    if type(loader) is not DataLoader or loader.batch_size is None or isinstance(loader.dataset, IterableDataset):
        return loader
    kept = ("batch_size", "num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context")
    sampler = loader.sampler
    # A weighted draw would repeat some images and miss others.
    rows = sampler.weights.nonzero()[:, 0].tolist() if isinstance(sampler, WeightedRandomSampler) else sorted(sampler)
    return DataLoader(loader.dataset, sampler=rows, **{name: getattr(loader, name) for name in kept})
