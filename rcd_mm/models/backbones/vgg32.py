"""The small network of the classic open-set protocols (Neal et al., 2018), which Vaze et al. call VGG32."""

from typing import Any

from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor, nn

_LEAK = 0.2
_STRIDES = (1, 1, 2)


@MODELS.register_module()
class VGG32(BaseModule):
    """Three stages of three 3 x 3 convolutions. Each stage drops whole channels first, and halves the size last.

    Args:
        out_channels: The width of the last map, and so of the feature.
        dropout: The share of channels that each stage drops.
        init_cfg: As in MMEngine, such as `dict(type="Pretrained", checkpoint=FILE)`.
    """

    def __init__(self, out_channels: int = 128, dropout: float = 0.2, init_cfg: Any = None) -> None:
        super().__init__(init_cfg)
        widths = iter((64, 64, 128, 128, 128, 128, 128, 128, out_channels))
        layers: list[nn.Module] = []
        channels = 3
        for _ in range(3):
            layers.append(nn.Dropout2d(dropout))
            for stride in _STRIDES:
                convolution = nn.Conv2d(channels, channels := next(widths), 3, stride, padding=1, bias=False)
                norm = nn.BatchNorm2d(channels)
                nn.init.normal_(convolution.weight, std=0.05)
                nn.init.normal_(norm.weight, mean=1, std=0.02)
                layers += [convolution, norm, nn.LeakyReLU(_LEAK, inplace=True)]
        self.layers = nn.Sequential(*layers)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.layers(images),)
