"""The kernel head as a part of a network. `rcd_mm.osr.kernel` has its mathematics."""

from collections.abc import Mapping
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor

from rcd_mm.models.heads.base import OpenSetHead
from rcd_mm.osr.kernel import DEFAULT_SETTINGS, KERNEL_STATE, kernel_outputs
from rcd_mm.osr.outputs import Outputs
from rcd_runtime.utils.errors import RCDError


@MODELS.register_module()
class KernelHead(OpenSetHead):
    """A Gaussian process on the backbone's vector, whose score is its largest output less a share of its variance.

    It has no weights to train: `KernelTrainLoop` or `rcd fit` solves for its state in closed form.

    Args:
        noise: The variance that is added to the kernel's diagonal.
        width: The kernel's width, as a factor on the mean cosine distance between known photos.
        variance_weight: How much of the predictive variance the score subtracts from the largest logit.
        balance: How strongly the logits of rare classes are lifted, so that they are accepted too. 0 lifts none.
    """

    has_own_score = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        noise: float = DEFAULT_SETTINGS.noise,
        width: float = DEFAULT_SETTINGS.width,
        variance_weight: float = DEFAULT_SETTINGS.variance_weight,
        balance: float = DEFAULT_SETTINGS.balance,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.options = {"noise": noise, "width": width, "variance_weight": variance_weight, "balance": balance}
        for name in KERNEL_STATE:
            self.register_buffer(name, torch.zeros(0))

    def solution(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in KERNEL_STATE}

    def adopt(self, solution: Mapping[str, Tensor]) -> None:
        """Take over the state of a `KernelClassifier`, whose sizes depend on the number of photos."""
        for name, present in self.solution().items():
            setattr(self, name, solution[name].to(present.device))

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.adopt({name: torch.empty_like(state.get(prefix + name, now)) for name, now in self.solution().items()})
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        solution = self.solution()
        if solution["centres"].numel() == 0:
            raise RCDError("The kernel head has not been fitted. Set train_cfg.type='KernelTrainLoop'.")
        return Outputs(features, *kernel_outputs(solution, features))
