"""ARPL with confusing samples (Chen et al., 2021)."""

from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rcd_mm.models.backbones.pooling import vector_and_map
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.gan import NOISE, SelfTrained, image_layers, to_target, vector_layers
from rcd_mm.models.heads.arpl import ReciprocalPointHead
from rcd_mm.models.precision import full_precision
from rcd_mm.models.stage import Stage, TrainingFeatures
from rcd_runtime.utils.errors import RCDError


class ConfusingSamples(nn.Module):
    """What only training needs: the GAN, and the BatchNorm weights that its images get in the backbone."""

    def __init__(
        self, model: OpenSetClassifier, weight: float = 0.1, side: int = 32, width: int = 64, rate: float = 2e-4
    ) -> None:
        super().__init__()
        self.weight, self.side = weight, side
        layers = vector_layers(model.head.in_channels, width) if model.frozen_backbone else image_layers(side, width)
        self.generator, self.discriminator = (SelfTrained(each, rate) for each in layers)
        norms = {name: each for name, each in model.backbone.named_modules() if isinstance(each, _BatchNorm)}
        weights = {
            key: value.detach().clone()
            for name, norm in norms.items()
            for key, value in norm.named_parameters(name)
            if value.requires_grad
        }
        self.weight_names, self.norm_weights = list(weights), nn.ParameterList(weights.values())
        self.statistic_names = [key for name, norm in norms.items() for key, _ in norm.named_buffers(name)]

    def run_backbone(self, backbone: nn.Module, images: Tensor) -> Tensor:
        """Its vector for generated images, which must leave the real images' statistics as they are."""
        swapped = {name: backbone.get_buffer(name).clone() for name in self.statistic_names}
        swapped |= dict(zip(self.weight_names, self.norm_weights, strict=True))
        return vector_and_map(torch.func.functional_call(backbone, swapped, (images,)), with_map=False)[0]


@MODELS.register_module()
class ConfusedClassifier(OpenSetClassifier):
    """ARPL, with a GAN whose samples look real and are trained to lie equally far from all reciprocal points.

    Args:
        loss_confusing: The options of `ConfusingSamples`. A stored model has none.
    """

    head: ReciprocalPointHead
    unsaved_parts = ("loss_confusing",)

    def __init__(self, loss_confusing: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(self.head, ReciprocalPointHead):
            raise RCDError("ConfusedClassifier needs a ReciprocalPointHead.")
        self.loss_confusing = None if loss_confusing is None else ConfusingSamples(self, **loss_confusing)

    def begin_stage(self, stage: Stage, training_features: TrainingFeatures) -> None:
        super().begin_stage(stage, training_features)
        if gan := self.loss_confusing:  # The pretrained weights were read after these were made.
            for name, weight in zip(gan.weight_names, gan.norm_weights, strict=True):
                weight.copy_(self.backbone.get_parameter(name))

    def batch_loss(self, inputs: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        terms, gan = super().batch_loss(inputs, target, images), self.loss_confusing
        if gan is None:
            return terms
        mean, std = self.data_preprocessor.mean / 255, self.data_preprocessor.std / 255
        if self.frozen_backbone:
            real = self.adapter(self.encode(inputs)[0]).detach()
        else:
            real = F.interpolate(inputs * std + mean, gan.side, mode="area")

        def certainty(fake: Tensor) -> Tensor:
            if not self.frozen_backbone:
                fake = (F.interpolate(fake, inputs.shape[2:], mode="bilinear") - mean) / std
                fake = gan.run_backbone(self.backbone, fake)
            with full_precision(inputs.device):
                return gan.weight * self.head.certainty(self.neck(fake if self.frozen_backbone else self.adapter(fake)))

        def generator_loss() -> Tensor:
            fake = gan.generator(noise)
            return to_target(gan.discriminator(fake), real=True) + certainty(fake)

        noise, fresh_noise = torch.randn(2, len(inputs), NOISE, device=inputs.device)
        critic, fake = gan.discriminator, gan.generator(noise)
        return terms | {
            "discriminator": critic.step(lambda: to_target(critic(real), True) + to_target(critic(fake), False)),
            "generator": gan.generator.step(generator_loss),
            "loss_confusing": certainty(gan.generator(fresh_noise)),
        }
