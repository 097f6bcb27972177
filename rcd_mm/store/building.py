"""Building the network of a stored model, whose weights are about to be loaded."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rcd_mm.compat import building_parts
from rcd_runtime.utils.errors import RCDError

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.rand, torch.randn, torch.randint}
_DRAWS = {torch.rand, torch.randn, torch.randint, torch.randperm, Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_}
_INITIALISERS = {getattr(nn.init, name) for name in ("uniform_", "normal_", "kaiming_uniform_")}
_SPARE_VALUES = 50_000_000
"""Room for what a network makes besides its weights, such as masks and a blank image to measure itself on."""


class _Building(TorchFunctionMode):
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
        with _Building(sum(weight.numel() for weight in weights.values())):
            network = MODELS.build(config)
        network.load_state_dict(weights)
    return network
