"""The three losses that RCD adds to cross-entropy."""

from collections.abc import Sequence

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn


class WeightedLoss(nn.Module):
    def __init__(self, loss_weight: float = 1.0) -> None:
        """Each of RCD's losses takes this argument.

        Args:
            loss_weight: A factor on the loss.
        """
        super().__init__()
        self.loss_weight = loss_weight


@MODELS.register_module()
class MaxEntropyLoss(WeightedLoss):
    """ME: the batch mean of sum_i p_i log p_i, over all k + u outputs (Eq. 3)."""

    def forward(self, logits: Tensor) -> Tensor:
        log_p = logits.float().log_softmax(1)
        return self.loss_weight * (log_p.exp() * log_p).sum(1).mean()


@MODELS.register_module()
class NegativeCorrelationLoss(WeightedLoss):
    """NC: the mean Pearson correlation of each counterfactual with what is left after it (Eq. 5 and 8).

    The correlation is taken for each image, across channels.

    Args:
        epsilon: Added to both variances. ME drives the first counterfactual towards a constant, where a smaller one
            lets the gradient explode.
    """

    def __init__(self, loss_weight: float = 1.0, epsilon: float = 1e-4) -> None:
        super().__init__(loss_weight)
        self.epsilon = epsilon

    def _standardise(self, features: Sequence[Tensor]) -> Tensor:
        stacked = torch.stack(list(features)).float()
        return nn.functional.layer_norm(stacked, stacked.shape[-1:], eps=self.epsilon)

    def forward(self, counterfactuals: Sequence[Tensor], remainders: Sequence[Tensor]) -> Tensor:
        return self.loss_weight * (self._standardise(counterfactuals) * self._standardise(remainders)).mean()


@MODELS.register_module()
class PotentialConfounderLoss(WeightedLoss):
    """PCL: the gap from the largest logit to the largest one outside the true class (Eq. 6), as a batch mean."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.float()
        rivals = logits.scatter(1, labels[:, None], -torch.inf)
        return self.loss_weight * (logits.amax(1) - rivals.amax(1)).mean()
