"""What lies before the last layer of a stock `ImageClassifier`, as one backbone."""

from collections.abc import Sequence
from typing import Any

from mmpretrain.models import TIMMBackbone
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.backbones.timm_encoder import timm_settings
from rcd_runtime.utils.errors import RCDError


@MODELS.register_module()
class StockFeatures(nn.Module):
    """A backbone and its necks, run as MMPretrain runs them.

    Args:
        backbone: The config of a backbone of MMPretrain.
        necks: The configs of the necks that follow it.
        img_size: The height and width of the images, since some backbones take no other.
    """

    def __init__(self, backbone: dict[str, Any], necks: Sequence[dict[str, Any]], img_size: Sequence[int]) -> None:
        super().__init__()
        self.backbone = MODELS.build(backbone)
        self.necks = nn.Sequential(*map(MODELS.build, necks))
        self.img_size = tuple(img_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.necks(self.backbone(images))[-1]


@MODELS.register_module()
class OfflineTIMMBackbone(TIMMBackbone):
    """A `TIMMBackbone` that a stored model may use: it fetches no weights and imports no name.

    Args:
        model_name: A timm name.
        options: The other arguments of `TIMMBackbone`, apart from `pretrained` and `checkpoint_path`.
    """

    def __init__(self, model_name: str, **options: Any) -> None:
        timm_settings(model_name)
        norm = options.get("norm_layer")
        if norm is not None and norm not in {*MODELS.module_dict, *MODELS.parent.module_dict}:
            raise RCDError(f"norm_layer must be a registered name, such as BN; got {norm!r}.")
        super().__init__(model_name, pretrained=False, checkpoint_path="", **options)
