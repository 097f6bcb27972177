"""A model's config as data that is safe to build, whoever wrote it.

MMEngine's registries import any dotted name that they are given, and several registered parts open a path or a URL.
So a stored config may hold only registered names, numbers and plain words.
"""

import re
from typing import Any

from mmengine.registry import Registry
from mmpretrain.models import TIMMBackbone
from mmpretrain.registry import MODELS, TRANSFORMS

from rcd_mm.errors import RCDError
from rcd_mm.models.backbones.weights import DINOV2_ARCHITECTURES
from rcd_mm.models.classifiers.open_set import OpenSetClassifier

_NAMES_A_SOURCE = re.compile(
    r"pretrained(?!_window)|checkpoint|init_cfg|(^|_)(file|url|dir|hub|scope)(_|$)|(?<!drop_)path"
)
_TRAINING_ONLY = re.compile(r"loss(_.*)?|train_cfg|batch_augments")
_PLAIN_WORDS = re.compile(r"[\w .+-]*")


def inference_config(config: Any) -> Any:
    """`config` less what only training needs: losses, augmentation and where the first weights came from."""
    if isinstance(config, dict):
        return {
            key: inference_config(value)
            for key, value in config.items()
            if not (_NAMES_A_SOURCE.search(key) or _TRAINING_ONLY.fullmatch(key))
        }
    return [inference_config(item) for item in config] if isinstance(config, list | tuple) else config


def _registered(name: str, registry: Registry) -> Any:
    """Looked up in the tables themselves, since `Registry.get` would import the name."""
    registry.import_from_location()
    bare = name.removeprefix("mmpretrain.")
    found = registry.module_dict.get(bare) or registry.parent.module_dict.get(bare)
    if found is None:
        raise RCDError(f"{name!r} is not a registered part. If it is your own, load its module with --import MODULE.")
    return found


def _check(config: Any, registry: Registry) -> None:
    if isinstance(config, dict):
        for key, value in config.items():
            if _NAMES_A_SOURCE.search(key):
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
