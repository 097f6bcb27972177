"""The interface between a classifier and its head."""

from typing import Any

import torch.nn.functional as F
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor

from rcd_mm.models.stage import StagedPart
from rcd_mm.osr.outputs import LinearLayer, Outputs


class OpenSetHead(BaseModule, StagedPart):
    """Turns a feature vector into k known logits. The classifier runs it in float32."""

    needs_map = False
    """Whether `forward` wants the feature map at test time. The vector is then that map's spatial mean."""
    trains_on_map = False
    """Whether the logits come from the map too. `loss` then gets the map as its features, if the backbone trains."""
    has_own_score = False
    """Whether `forward` fills in `Outputs.head_score`."""
    target_size: int | None = None
    """The side in pixels at which `loss` wants the images, if it wants them."""

    def __init__(
        self, in_channels: int, num_classes: int, loss: dict[str, Any] | None = None, init_cfg: Any = None
    ) -> None:
        """Every open-set head takes these arguments.

        Args:
            in_channels: The width d of the features. The classifier fills it in.
            num_classes: The number k of known classes. `rcd train` and `rcd fit` fill it in.
            loss: The config of the loss on the logits; by default `SmoothedCELoss` without smoothing.
            init_cfg: How to initialise the weights, as in MMEngine's `BaseModule`.
        """
        super().__init__(init_cfg)
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.class_loss = MODELS.build(loss or {"type": "mmpretrain.SmoothedCELoss"})

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        """Compute the logits, and the features that scores will read.

        Args:
            features: N x d.
            feature_map: N x d x h x w, if the head sets `needs_map` and the backbone has run.
        """
        raise NotImplementedError

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        """The loss terms, each named `loss_...`.

        Args:
            features: N x d, or the map if the head sets `trains_on_map` and the backbone trains.
            target: N labels, or N x k weights under Mixup.
            images: RGB from 0 to 1, if the head sets `target_size`.
        """
        return {"loss_ce": self.class_loss(self(features).logits, target)}

    def last_layer(self) -> LinearLayer | None:
        """The linear map from `Outputs.features` to `Outputs.logits`, if there is one."""
        return None


def dominant_label(target: Tensor) -> Tensor:
    """Each image's label with the most weight.

    Args:
        target: N labels, which pass through, or N x k weights.
    """
    return target.argmax(1) if target.ndim == 2 else target


def class_means(features: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """The mean feature of each class (k x d), which is zero for a class that has no image.

    Args:
        features, labels: N x d, and N class numbers.
        num_classes: k.
    """
    members = F.one_hot(labels, num_classes).to(features.dtype)
    return members.T @ features / members.sum(0).clamp_min(1)[:, None]


def squared_distances(features: Tensor, points: Tensor) -> Tensor:
    """The N x k squared distances, computed without an N x k x d array.

    Args:
        features, points: N x d and k x d.
    """
    return features.square().sum(1, keepdim=True) - 2 * features @ points.T + points.square().sum(1)
