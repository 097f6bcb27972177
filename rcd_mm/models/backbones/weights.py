"""A backbone's first weights: from a file or the Hugging Face hub, with DINOv2 as Meta publishes it."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError, cause_of

DINOV2_ARCHITECTURES = {
    "facebook/dinov2-small": "vit_small_patch14_dinov2",
    "facebook/dinov2-base": "vit_base_patch14_dinov2",
    "facebook/dinov2-large": "vit_large_patch14_dinov2",
    "facebook/dinov2-giant": "vit_giant_patch14_dinov2",
}

_DINOV2_RENAMES = {
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"weights_in": "fc1",
    r"weights_out": "fc2",
    r"^layernorm": "norm",
}


def _dinov2_to_timm(state: dict[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for key, value in state.items():
        if ".query." in key:
            value = torch.cat([state[key.replace("query", part)] for part in ("query", "key", "value")])
            key = key.replace("attention.attention.query", "attn.qkv")
        elif ".attention.attention." in key or key.endswith("mask_token"):
            continue
        for pattern, replacement in _DINOV2_RENAMES.items():
            key = re.sub(pattern, replacement, key)
        converted[key] = value
    return converted


class WithoutRandomWeights(TorchFunctionMode):
    """Makes zeros of the random weights of a network whose every weight is about to be loaded, in this thread."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        # By name, since transformers swaps torch's initialisers for its own while it builds.
        if getattr(func, "__name__", None) in ("uniform_", "normal_", "kaiming_uniform_"):
            return nn.init.zeros_(args[0] if args else kwargs["tensor"])
        return func(*args, **kwargs)


def read_weights(path: str | Path) -> dict[str, Tensor]:
    """The tensors of a safetensors or torch file. It runs no code from the file."""
    limits.ARRAY_FILE.check(path)
    is_safetensors = str(path).lower().endswith(".safetensors")
    stored: Any = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    return stored.get("state_dict", stored)


@contextmanager
def reading_weights_file(path: str | Path) -> Iterator[None]:
    """Blame the file for whatever fails in the block."""
    if not Path(path).is_file():
        raise RCDError(f"The weights file {path} does not exist.")
    try:
        yield
    except Exception as error:
        raise wrong_weights(path, cause_of(error)) from error


@contextmanager
def fetching_weights(name: str) -> Iterator[None]:
    """Blame the download for whatever fails in the block."""
    try:
        yield
    except Exception as error:
        raise RCDError(
            f"Could not fetch the weights of {name} ({cause_of(error, 80)}). Download them on another machine and "
            "pass --weights FILE, or set model.backbone.pretrained to the file."
        ) from error


def wrong_weights(source: str | Path, fault: str) -> RCDError:
    return RCDError(f"{source} does not hold weights for this backbone: {fault}. Check --backbone.")


def load_weights_file(network: Any, path: str | Path, **resizing: Any) -> None:
    """Fill every weight of a timm network from a file, or say how the file differs."""
    with reading_weights_file(path):
        state = read_weights(path)
        if "embeddings.cls_token" in state:
            state = _dinov2_to_timm(state)
        # timm's filter for the architecture resizes position tables to the image size.
        adapt = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
        missing, spare = network.load_state_dict(adapt(state, network, **resizing) if adapt else state, strict=False)
    # Only the classifier may be left over.
    classifier = network.pretrained_cfg.get("classifier") or ()
    layers = [classifier] if isinstance(classifier, str) else classifier
    heads = {layer.partition(".")[0] for layer in layers}  # LeViT's `head.linear` has a `head.bn` beside it.
    spare = [key for key in spare if key.partition(".")[0] not in heads]
    if fault := misfit(missing, spare):
        raise wrong_weights(path, fault)


def misfit(missing: Sequence[str], spare: Sequence[str]) -> str | None:
    """Say how stored weights fail to fit a network, if they do. Spare ones count: a ResNet-34's fill a ResNet-18."""
    for fault, keys in (("it lacks", missing), ("the model has no place for", spare)):
        if keys:
            return f"{fault} {len(keys)} tensors, such as {keys[0]}"
    return None


def local_file(repository: str, names: Sequence[str]) -> Path | None:
    """The first of these files that a model's folder, or the cache of a model on the hub, has. It costs no request."""
    if Path(repository).is_dir():
        return next((Path(repository, name) for name in names if Path(repository, name).is_file()), None)
    for name in names:
        with suppress(LocalEntryNotFoundError):
            return Path(hf_hub_download(repository, name, local_files_only=True))
    return None


def model_file(repository: str, names: Sequence[str]) -> Path:
    """The first of these files that a model on the hub, or its folder, has. One that is cached costs no request."""
    if path := local_file(repository, names):
        return path
    for name in () if Path(repository).is_dir() else names:
        try:
            return Path(hf_hub_download(repository, name))
        except LocalEntryNotFoundError:  # The hub is out of reach, so the other names would fail too.
            raise
        except EntryNotFoundError:
            continue
    raise FileNotFoundError(f"it has no {names[0]}")
