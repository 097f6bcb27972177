"""LogitNorm (Wei et al., 2022)."""

import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class LogitNormLoss(nn.Module):
    """Cross-entropy on z / (temperature |z|), which longer logits cannot lower."""

    def __init__(self, temperature: float = 0.04) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        length = logits.norm(dim=1, keepdim=True) + 1e-7
        return F.cross_entropy(logits / (self.temperature * length), target)
