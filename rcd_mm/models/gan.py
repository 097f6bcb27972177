"""The generator and discriminator of ARPL's confusing samples, which train themselves inside another network's step."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from rcd_runtime.utils.errors import RCDError

NOISE = 100
_BETAS = (0.5, 0.999)


class SelfTrained(nn.Module):
    """A network with an Adam of its own, whose state is in buffers, so that a checkpoint resumes it exactly.

    Its weights ask for gradients only during `step`, so the training loop and its optimiser leave them alone.
    """

    moments: Tensor
    steps: Tensor

    def __init__(self, layers: list[nn.Module], rate: float) -> None:
        super().__init__()
        self.network, self.rate = nn.Sequential(*layers).requires_grad_(False), rate
        for layer in layers:
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.normal_(layer.weight, std=0.02)
        self.register_buffer("moments", torch.zeros(2, sum(weight.numel() for weight in self.parameters())))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs).float()

    def step(self, objective: Callable[[], Tensor]) -> Tensor:
        """Take one step down the objective, and return its value before that."""
        weights = list(self.requires_grad_().parameters())
        loss = objective()
        gradient = parameters_to_vector(each.contiguous() for each in torch.autograd.grad(loss, weights))
        self.requires_grad_(False)
        all_reduce(gradient, "mean")
        self.steps += 1
        mean, square = (
            moment.lerp_(value, 1 - beta) / (1 - beta**self.steps)
            for moment, value, beta in zip(self.moments, (gradient, gradient.square()), _BETAS, strict=True)
        )
        changes = (self.rate * mean / (square.sqrt() + 1e-8)).split([weight.numel() for weight in weights])
        for weight, change in zip(weights, changes, strict=True):
            weight.sub_(change.view(weight.shape))
        torch.clear_autocast_cache()  # It holds copies of the old weights.
        return loss.detach()


def to_target(logits: Tensor, real: bool) -> Tensor:
    """The binary cross-entropy of a discriminator's logits."""
    return F.softplus(-logits if real else logits).mean()


def image_layers(side: int, width: int) -> tuple[list[nn.Module], list[nn.Module]]:
    """The authors' DCGAN for images of 32 or 64 pixels: a generator of values from 0 to 1, and a discriminator."""
    if side not in (32, 64):
        raise RCDError(f"model.loss_confusing.side must be 32 or 64; got {side}.")

    def norm(channels: int) -> nn.Module:
        return nn.BatchNorm2d(channels, track_running_stats=False)

    widths = [NOISE, 8 * width, 4 * width, 2 * width, *([width] if side == 64 else []), 3]
    generator: list[nn.Module] = [nn.Unflatten(1, (NOISE, 1, 1))]
    for depth, (a, b) in enumerate(pairwise(widths)):
        generator += [nn.ConvTranspose2d(a, b, 4, *((2, 1) if depth else (1, 0)), bias=False), norm(b), nn.ReLU()]
    critic: list[nn.Module] = [nn.Conv2d(3, 2 * width, 4, 2, 1, bias=False), nn.LeakyReLU(0.2)]
    for a in (2 * width, 4 * width):
        critic += [nn.Conv2d(a, 2 * a, 4, 2, 1, bias=False), norm(2 * a), nn.LeakyReLU(0.2)]
    critic += [nn.Conv2d(8 * width, 16 * width, 4, bias=False), nn.Sigmoid(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return [*generator[:-2], nn.Sigmoid()], [*critic, nn.Linear(16 * width, 1)]


def vector_layers(channels: int, width: int) -> tuple[list[nn.Module], list[nn.Module]]:
    """The same pair for a frozen backbone's vectors."""

    def perceptron(inputs: int, outputs: int) -> list[nn.Module]:
        hidden = [layer for a in (inputs, 4 * width) for layer in (nn.Linear(a, 4 * width), nn.LeakyReLU(0.2))]
        return [*hidden, nn.Linear(4 * width, outputs)]

    return perceptron(NOISE, channels), perceptron(channels, 1)
