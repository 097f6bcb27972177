"""The kernel head as a part of a network. `rcd_mm.osr.kernel` has its mathematics."""

from collections.abc import Mapping
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor

from rcd_mm.models.heads.base import OpenSetHead
from rcd_mm.osr.kernel import DEFAULT_SETTINGS, KERNEL_STATE, NAME_STATE, kernel_outputs
from rcd_mm.osr.outputs import Outputs
from rcd_runtime.utils.errors import RCDError

_OPTIONAL_BUFFERS = (*NAME_STATE, "text_vectors")


@MODELS.register_module()
class KernelHead(OpenSetHead):
    """A Gaussian process on the backbone's vector, whose score is its largest output less a share of its variance.

    It has no weights to train: `KernelTrainLoop` or `rcd fit` solves for its state in closed form.

    Args:
        noise: The variance that is added to the kernel's diagonal.
        width: The kernel's width, as a factor on the mean cosine distance between known photos.
        variance_weight: How much of the predictive variance the score subtracts from the largest logit.
        balance: How strongly the logits of rare classes are lifted, so that they are accepted too. 0 lifts none.
        name_weight: How much the class names add to the logits, where `rcd fit` has a backbone that reads text. By
            default the training photos choose. With 0, no text tower is fetched.
    """

    has_own_score = True
    text_vectors: Tensor | None
    """k x d, with zeros for a class that has none. They serve the next fit, and prediction reads only the state."""
    name_weight: Tensor | None

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        noise: float = DEFAULT_SETTINGS.noise,
        width: float = DEFAULT_SETTINGS.width,
        variance_weight: float = DEFAULT_SETTINGS.variance_weight,
        balance: float = DEFAULT_SETTINGS.balance,
        name_weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.options = {
            "noise": noise,
            "width": width,
            "variance_weight": variance_weight,
            "balance": balance,
            "name_weight": name_weight,
        }
        for name in KERNEL_STATE:
            self.register_buffer(name, torch.zeros(0))
        for name in _OPTIONAL_BUFFERS:
            self.register_buffer(name, None)

    def solution(self) -> dict[str, Tensor]:
        return {name: each for name in (*KERNEL_STATE, *NAME_STATE) if (each := getattr(self, name)) is not None}

    def adopt(self, solution: Mapping[str, Tensor]) -> None:
        """Take over the state of a `KernelClassifier`, whose sizes depend on the number of photos."""
        device = self.get_buffer("origin").device
        for name in (*KERNEL_STATE, *NAME_STATE):
            setattr(self, name, solution[name].to(device) if name in solution else None)

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        names = (*KERNEL_STATE, *_OPTIONAL_BUFFERS)
        stored = {name: torch.empty_like(state[prefix + name]) for name in names if prefix + name in state}
        self.adopt({name: getattr(self, name) for name in KERNEL_STATE} | stored)
        self.text_vectors = stored.get("text_vectors")
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        solution = self.solution()
        if solution["centres"].numel() == 0:
            raise RCDError("The kernel head has not been fitted. Set train_cfg.type='KernelTrainLoop'.")
        return Outputs(features, *kernel_outputs(solution, features))
