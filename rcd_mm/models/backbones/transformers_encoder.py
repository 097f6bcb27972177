"""A vision model of `transformers` as a backbone. The library is imported only when one is used.

An architecture is a plain dictionary: a `model_type`, and settings that this type's own config class declares.
The settings that all of the library's models share are left out, since some of them fetch code or kernels by name.
"""

import inspect
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub.errors import EntryNotFoundError
from mmengine.logging import print_log
from mmengine.utils import digit_version, to_2tuple
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.backbones.partial_weights import PartialWeights
from rcd_mm.models.backbones.weights import (
    DINOV2_ARCHITECTURES,
    WithoutRandomWeights,
    fetching_weights,
    local_file,
    misfit,
    model_file,
    read_weights,
    reading_weights_file,
    wrong_weights,
)
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError, cause_of, suggest

_LEAST_VERSIONS = {"transformers": "5.27", "torch": "2.6"}
_WEIGHTS_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


@MODELS.register_module()
class TransformersEncoder(nn.Module):
    """Gives the model's pooled output. If it has none, that is its class token, or else the mean of its last layer.

    `choose_backbone` writes this config from a model's name.

    Args:
        architecture: The `model_type` and its settings. They are all that a stored model needs to be built.
        hub_name: The model on the hub, or its folder. A stored model does not keep it.
        pretrained: True for the published weights, a file's path, or False for random weights.
            They are read when training starts.
        img_size: The image side.
        bgr: Whether the model was trained on blue, green and red, in that order.
        with_cp: Gradient checkpointing, which saves memory by computing each block again in the backward pass.
    """

    def __init__(
        self,
        architecture: Mapping[str, Any],
        hub_name: str | None = None,
        pretrained: bool | str = True,
        img_size: int = 224,
        bgr: bool = False,
        with_cp: bool = False,
    ) -> None:
        super().__init__()
        self.hub_name, self.pretrained, self.img_size, self.bgr = hub_name, pretrained, img_size, bgr
        with WithoutRandomWeights() if pretrained else nullcontext():
            self.network = _build_network(architecture)
        if with_cp:
            if not self.network.supports_gradient_checkpointing:
                raise RCDError("transformers has no gradient checkpointing for this backbone. Remove with_cp.")
            self.network.gradient_checkpointing_enable({"use_reentrant": False})
        # ViT's pooler is a layer that its classifier skips, and most published files have no weights for it.
        if hasattr(getattr(self.network, "pooler", None), "dense"):
            self.network.pooler = None
        weights = {name.rpartition(".")[2]: weight for name, weight in self.network.named_parameters()}
        if "mask_token" in weights:  # It gets no gradient, for which distributed training would wait.
            weights["mask_token"].requires_grad_(False)
        self.has_class_token = "cls_token" in weights
        can_resize = "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters
        self.table_size = to_2tuple(architecture.get("image_size")) if can_resize else None

    def init_weights(self) -> None:
        """Read the first weights."""
        if not self.pretrained:
            print_log(f"{self.hub_name or 'The backbone'} starts from random weights, as asked.", "current")
            return
        if isinstance(self.pretrained, str):
            with reading_weights_file(self.pretrained):
                source, fault = self.pretrained, _fill_network(self.network, read_weights(self.pretrained))
        elif self.hub_name:
            is_tower = self.network.config.model_type.endswith("_vision_model")
            wanted = (lambda key: not key.startswith("text_model.")) if is_tower else None
            source, fault = self.hub_name, _fill_network(self.network, published_weights(self.hub_name, wanted))
        else:
            raise RCDError("The backbone names no weights. Set model.backbone.hub_name or model.backbone.pretrained.")
        if fault:
            raise wrong_weights(source, fault)

    def _outputs(self, images: Tensor) -> Any:
        resizes = self.table_size is not None and tuple(self.table_size) != tuple(images.shape[2:])
        options = {"interpolate_pos_encoding": True} if resizes else {}
        return self.network(pixel_values=images.flip(1) if self.bgr else images, **options)

    def forward(self, images: Tensor) -> Tensor:
        outputs = self._outputs(images)
        if outputs.get("pooler_output") is not None:
            return outputs.pooler_output.flatten(1)
        last = outputs.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        return last[:, 0] if self.has_class_token else last.mean(1)

    def feature_map(self, images: Tensor) -> Tensor:
        """The last layer as N x d x h x w, less any class and register tokens."""
        last = self._outputs(images).last_hidden_state
        if last.ndim == 4:
            return last
        side, patch = math.isqrt(last.shape[1]), getattr(self.network.config, "patch_size", None)
        if self.has_class_token and isinstance(patch, int):
            side = min(side, images.shape[2] // patch)
        return last[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))


def require_transformers() -> None:
    """Stop unless the library can be used. An older Python or torch, which all else supports, has to do without it."""
    for package, least in _LEAST_VERSIONS.items():
        if find_spec(package) is None or digit_version(version(package)) < digit_version(least):
            raise RCDError(f'This backbone needs Python 3.11 or later and `pip install "{package}>={least}"`.')


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, with its reports and progress bars off until the block ends."""
    require_transformers()
    import transformers

    logger, bars = logging.getLogger("transformers"), transformers.utils.logging
    level = logger.level
    logger.setLevel(logging.ERROR)
    hook = bars.set_tqdm_hook(lambda factory, args, options: factory(*args, **{**options, "disable": True}))
    try:
        yield transformers
    finally:
        bars.set_tqdm_hook(hook)
        logger.setLevel(level)


def _classes(transformers: Any, model_type: Any) -> tuple[Any, Any]:
    """The config class and the model class, from the library's own tables."""
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise RCDError(
            f"transformers {transformers.__version__} has no model of type {model_type!r}, and code that comes with "
            "a model is never run. Upgrade transformers, or choose another backbone."
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    # Wrappers and composites take the name of another model, which they would fetch.
    is_single = not (model_type.startswith("timm") or config_class.sub_configs)
    model_class = transformers.MODEL_MAPPING.get(config_class, None) if is_single else None
    if getattr(model_class, "main_input_name", None) != "pixel_values":
        raise RCDError(f"A model of type {model_type!r} is not a plain image encoder. Choose another backbone.")
    return config_class, model_class


def own_settings(transformers: Any, config_class: Any) -> set[str]:
    return config_class().to_dict().keys() - transformers.PretrainedConfig().to_dict().keys()


def read_model(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The architecture of a model's vision tower, and the settings of its image processor."""
    with quiet_transformers() as transformers:
        config = _read_json(name, "config.json")
        model_type = config.get("model_type")
        if isinstance(config.get("vision_config"), dict) and model_type in transformers.CONFIG_MAPPING:
            tower = transformers.CONFIG_MAPPING[model_type].sub_configs.get("vision_config")
            config = config["vision_config"]
            model_type = getattr(tower, "model_type", None) or config.get("model_type")
        config_class, _ = _classes(transformers, model_type)
        own = own_settings(transformers, config_class)
        # Defaults are written out, since a later version of the library may have others.
        full = config_class(**{key: config[key] for key in own & config.keys()}).to_dict()
    architecture = {"model_type": model_type, **{key: full[key] for key in sorted(own & full.keys())}}
    if "mask_ratio" in architecture:  # A masked autoencoder would hide most of each image, at random.
        architecture["mask_ratio"] = 0.0
    return json.loads(json.dumps(architecture)), _image_processor(name)


def _image_processor(name: str) -> dict[str, Any]:
    """Its settings as the library applies them: those that its file leaves out are its class's defaults."""
    stated = _read_json(name, "preprocessor_config.json", "processor_config.json")
    kind = str(stated.get("image_processor_type") or stated.get("feature_extractor_type"))
    kind = kind.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    with quiet_transformers() as transformers:
        if not (kind.endswith("ImageProcessor") and hasattr(transformers, kind)):
            return stated
        processor = getattr(transformers, kind).from_dict(stated)
    switches = ("do_center_crop", "do_normalize", "do_rescale")  # `to_dict` leaves out one that is None, which is off.
    return processor.to_dict() | {switch: bool(getattr(processor, switch, False)) for switch in switches}


def _read_json(name: str, file: str, *others: str) -> dict[str, Any]:
    try:
        path = model_file(name, [file, *others])
        contents = json.loads(limits.SETTINGS_FILE.read(path))
        # A processor that holds a tokeniser too saves its image processor inside its own file.
        return dict(contents["image_processor"] if path.name == "processor_config.json" else contents)
    except Exception as error:
        hint = suggest(name, DINOV2_ARCHITECTURES) if name.startswith("facebook/dino") else ""
        raise RCDError(
            f"Could not read {file} of {name} ({cause_of(error, 80)}).{hint} Check the name, or download the model "
            "on another machine and give its folder as the backbone."
        ) from error


def _build_network(architecture: Mapping[str, Any]) -> Any:
    """The network, from the library's own code alone."""
    settings = dict(architecture)
    with quiet_transformers() as transformers:
        config_class, model_class = _classes(transformers, settings.pop("model_type", None))
        if foreign := sorted(settings.keys() - own_settings(transformers, config_class)):
            raise RCDError(
                f"{foreign[0]!r} is no setting of a {config_class.model_type} network in transformers "
                f"{transformers.__version__}. Remove it, or install the version that the model was made with."
            )
        return model_class(config_class(**settings))


def published_weights(name: str, wanted: Callable[[str], bool] | None = None) -> dict[str, Tensor]:
    """A model's weights, under the names that its publisher gave them. If it can, it fetches only the `wanted` ones."""
    with fetching_weights(name):
        if wanted and not local_file(name, _WEIGHTS_FILES):
            with suppress(EntryNotFoundError):  # Its weights are in another form.
                parts = PartialWeights(name)
                return parts.tensors(list(filter(wanted, parts.shapes)))
        path = model_file(name, _WEIGHTS_FILES)
        if path.suffix != ".json":
            return read_weights(path)
        index = json.loads(limits.SETTINGS_FILE.read(path))
        shards = sorted({Path(shard).name for shard in index["weight_map"].values()})
        return {key: value for shard in shards for key, value in read_weights(model_file(name, [shard])).items()}


def _fill_network(network: Any, state: dict[str, Tensor]) -> str | None:
    """Load published weights, which the library renames as it reads them, or else say how they fail to fit."""
    with quiet_transformers():
        loaded, report = type(network).from_pretrained(
            None, config=network.config, state_dict=state, output_loading_info=True, ignore_mismatched_sizes=True
        )
    if report["mismatched_keys"]:
        return f"{min(report['mismatched_keys'])[0]} has another shape"
    wanted = network.state_dict().keys()
    # A text tower or a classifier may be left over, but not more layers of a part that the network has.
    parts = tuple({key.partition(".")[0] + "." for key in wanted})
    spare = (key.removeprefix(f"{network.base_model_prefix}.") for key in report["unexpected_keys"])
    fault = misfit(sorted(wanted & set(report["missing_keys"])), sorted(key for key in spare if key.startswith(parts)))
    if not fault:
        network.load_state_dict({key: value for key, value in loaded.state_dict().items() if key in wanted})
    return fault
