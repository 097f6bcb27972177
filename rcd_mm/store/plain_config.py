"""A model's config as data that is safe to build, whoever wrote it, and building it.

MMEngine's registries import any dotted name that they are given, and several registered parts open a path or a URL.
So a stored config may hold only registered names, numbers and plain words.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.registry import Registry
from mmpretrain.models import TIMMBackbone
from mmpretrain.registry import MODELS, TRANSFORMS
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rcd_mm.compat import building_parts
from rcd_mm.models.backbones.weights import DINOV2_ARCHITECTURES
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError

SIZE_KEYS = ("short_side", "crop_size", "scale", "size")
"""The keys under which a pipeline's steps give a size in pixels."""
# These keys have the stack fetch or import something, whatever their value.
_LOADS = re.compile(r"pretrained(_cfg.*)?|checkpoint(_path)?|init_cfg|cache_dir|_scope_")
_MAY_NAME_A_FILE = re.compile(r"pretrained|checkpoint|path|(^|_)(file|url|dir|hub)(_|$)")
_TRAINING_ONLY = re.compile(r"loss(_.*)?|train_cfg|batch_augments")
_PLAIN_WORDS = re.compile(r"[\w .+-]*")

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.rand, torch.randn, torch.randint}
_DRAWS = {torch.rand, torch.randn, torch.randint, torch.randperm, Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_}
_INITIALISERS = {getattr(nn.init, name) for name in ("uniform_", "normal_", "kaiming_uniform_")}
_SPARE_VALUES = 50_000_000
"""Room for what a network makes besides its weights, such as masks and a blank image to measure itself on."""


def inference_config(config: Any, in_backbone: bool = False) -> Any:
    """`config` less what only training needs: losses, augmentation and where the first weights came from."""
    if isinstance(config, list | tuple):
        return [inference_config(item, in_backbone) for item in config]
    if not isinstance(config, dict):
        return config
    kept = {}
    for key, value in config.items():
        is_training_part = _TRAINING_ONLY.fullmatch(key) and isinstance(value, dict | list | tuple | None)
        if not (is_training_part or _LOADS.fullmatch(key) or (in_backbone and names_a_file(key, value))):
            kept[key] = inference_config(value, in_backbone or key == "backbone")
    return kept


def stored_config(config: Mapping[str, Any], model: OpenSetClassifier) -> dict[str, Any]:
    """What `model.json` holds of the config that built this model, with the classes and the score that it has now."""
    head = {**config["head"], "num_classes": model.head.num_classes}
    return inference_config({**config, "head": head, "score": model.decision.score.spec()})


def names_a_file(key: str, value: Any) -> bool:
    """Whether the option holds a path or an address. `num_paths=3` and `pathway="left"` do not."""
    return bool(_MAY_NAME_A_FILE.search(key) and isinstance(value, str | Path) and re.search(r"[./\\]", str(value)))


def check_storable(model: dict[str, Any], pipeline: list[dict[str, Any]]) -> None:
    """Refuse, before any training, a model that would not load once it is saved."""
    try:
        check_model_config(inference_config(model))
        check_pipeline(inference_config(pipeline))
    except RCDError as error:
        raise RCDError(f"This model could not be saved: {error}") from error


def _registered(name: str, registry: Registry) -> Any:
    """Look a part up in the tables themselves, since `Registry.get` would import the name."""
    registry.import_from_location()
    bare = name.removeprefix("mmpretrain.")
    found = registry.module_dict.get(bare) or registry.parent.module_dict.get(bare)
    if found is None:
        raise RCDError(f"{name!r} is not a registered part. If it is your own, load its module with --import MODULE.")
    return found


def _check(config: Any, registry: Registry) -> None:
    if isinstance(config, dict):
        for key, value in config.items():
            if _LOADS.fullmatch(key) or names_a_file(key, value):
                raise RCDError(f"it sets {key!r}, and a stored model may not point to another file.")
            if key == "type":
                _check_part(value, registry)
            else:
                _check(value, registry)
    elif isinstance(config, list):
        for item in config:
            _check(item, registry)
    elif isinstance(config, str) and not (_PLAIN_WORDS.fullmatch(config) or config in DINOV2_ARCHITECTURES):
        raise RCDError(f"it holds {config!r}, and a stored model may hold no path, address or code.")


def _check_part(name: str, registry: Registry) -> None:
    part = _registered(name, registry)
    package = part.__module__.split(".")
    # These take a model's name or a file from their arguments, and fetch it while they are built.
    fetches = part is TIMMBackbone or (
        package[:2] == ["mmpretrain", "models"] and package[2] not in ("backbones", "utils", "necks")
    )
    if fetches or (package[0] in ("mmcv", "mmpretrain") and part.__name__.startswith("Load")):
        raise RCDError(f"it uses {name}, which a stored model may not. Use TimmEncoder for timm, LoadPhoto for images.")


def check_model_config(config: dict[str, Any]) -> None:
    if not issubclass(_registered(config["type"], MODELS), OpenSetClassifier):
        raise RCDError(f"{config['type']} is not an open-set classifier.")
    # A score is built from its own table, which imports nothing.
    _check({key: value for key, value in config.items() if key != "score"}, MODELS)


def check_pipeline(pipeline: list[dict[str, Any]]) -> None:
    _check(pipeline, TRANSFORMS)
    for size in (step[key] for step in pipeline for key in SIZE_KEYS if step.get(key)):
        if np.max(size) > limits.RESIZED_SIDE.most:
            raise RCDError(f"it resizes images to {size} pixels, and the limit is {limits.RESIZED_SIDE.most}.")


class _BoundedConstruction(TorchFunctionMode):
    """Caps the size of all new tensors, and draws from a generator of its own. It acts in this thread alone."""

    def __init__(self, stored_values: int) -> None:
        super().__init__()
        self.room = 2 * stored_values + _SPARE_VALUES
        self.generator = torch.Generator()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self.room -= func(*args, **{**kwargs, "device": "meta"}).numel()
            if self.room < 0:
                raise RCDError("it describes a far larger network than its weights hold. Copy both files again.")
        if func in _INITIALISERS:  # Their values would be overwritten.
            return args[0] if args else kwargs["tensor"]
        if func in _DRAWS and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self.generator}
        return func(*args, **kwargs)


def build_with_weights(config: dict[str, Any], weights: Mapping[str, Tensor]) -> Any:
    """The network, built without touching the host's random state or taking much more memory than its weights."""
    with building_parts():
        with _BoundedConstruction(sum(weight.numel() for weight in weights.values())):
            network = MODELS.build(config)
        network.load_state_dict(weights)
    return network
