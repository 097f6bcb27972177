"""The plain linear head, and RCD's head with reserved logits."""

from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.heads.base import OpenSetHead
from rcd_mm.osr.outputs import LinearLayer, Outputs
from rcd_runtime.utils.errors import RCDError

_PENALTY_OVER_CLASSES = 2.5
_FIT_ITERATIONS = 25


@MODELS.register_module()
class OpenSetLinearHead(OpenSetHead):
    """A linear head, z = W x + b. Its layer is named as in MMPretrain's `LinearClsHead`, so stock checkpoints load.

    Args:
        bias: Whether the layer has b.
    """

    def __init__(self, in_channels: int, num_classes: int, bias: bool = True, **kwargs: Any) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.fc = nn.Linear(in_channels, num_classes, bias=bias)

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        return Outputs(features, F.linear(features, *self.last_layer()))

    def last_layer(self) -> LinearLayer:
        weight = self.fc.weight[: self.num_classes]
        return LinearLayer(weight, weight.new_zeros(len(weight)) if self.fc.bias is None else self.fc.bias)

    def fit(self, features: Tensor, labels: Tensor, penalty: float | None = None) -> None:
        """Minimise the head's loss on fixed features over its weights, which is a convex problem. A bias stays.

        Args:
            features: N x d, of any scale.
            labels: Their N classes.
            penalty: Half of this times the squared change of the weights joins the loss, for features whose mean
                square is 1. The fit then keeps what was learnt, and does not memorise a few images. The default suits
                an untrained head. It falls with the number of classes, as does each one's share of the loss.
        """
        strength = _PENALTY_OVER_CLASSES / self.num_classes if penalty is None else penalty
        with torch.no_grad():
            scale = features.square().mean().sqrt().clamp_min(1e-6)
            logits, unit_features = self.fc(features), features / scale
        change = torch.zeros_like(self.fc.weight, requires_grad=True)
        solver = torch.optim.LBFGS([change], max_iter=_FIT_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            loss = self.class_loss(logits + unit_features @ change.T, labels) + strength / 2 * change.square().sum()
            loss.backward()
            return loss.detach()

        solver.step(objective)
        with torch.no_grad():
            self.fc.weight += change / scale


@MODELS.register_module()
class ExpandedLinearHead(OpenSetLinearHead):
    """RCD's linear head, z = A c, with k known and u reserved outputs and no bias (Eq. 2).

    Only training computes the reserved logits: neither the class nor the score reads them (Eq. 10).

    Args:
        num_reserved: u, the number of outputs that belong to no known class.
    """

    def __init__(self, in_channels: int, num_classes: int, num_reserved: int = 1024, **kwargs: Any) -> None:
        if num_reserved < 0:
            raise RCDError(f"model.head.num_reserved must be 0 or more; got {num_reserved}.")
        super().__init__(in_channels, num_classes, bias=False, **kwargs)
        self.num_reserved = num_reserved
        self.fc = nn.Linear(in_channels, num_classes + num_reserved, bias=False)

    def all_logits(self, features: Tensor) -> Tensor:
        return self.fc(features)

    def centre(self) -> None:
        """Make each image's known logits sum to zero, as a plain classifier's nearly do.

        One vector is taken from every row of A, which changes no softmax and so no loss. It does change the score:
        what the known logits have in common says little of any one class, and is larger for unknown images.
        """
        self.fc.weight.data -= self.fc.weight.data[: self.num_classes].mean(0)

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        if target.ndim == 2:
            target = F.pad(target, (0, self.num_reserved))
        return {"loss_ce": self.class_loss(self.all_logits(features), target)}
