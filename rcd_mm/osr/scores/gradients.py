"""Scores that come from gradients."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from rcd_mm.osr.options import NonNegative, Positive
from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores.base import AGREES_WITH_OPENOOD, AGREES_WITH_PYTORCH_OOD, Score, register_score
from rcd_mm.osr.scores.logits import MaxSoftmax, softmax


def input_gradient(objective: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """The gradient in the images alone, even where gradients are switched off."""
    with torch.inference_mode(False), torch.enable_grad():
        images = inputs.detach().clone().requires_grad_()
        return torch.autograd.grad(objective(images), images)[0]


@register_score("gradnorm")
class GradNorm(Score):
    """|p - 1 / K|_1 |h|_1: in closed form, the L1 norm of the gradient in W of the cross-entropy to a flat target."""

    title = "GradNorm"
    summary = "The size of the last layer's gradient towards a uniform prediction"
    source = "Huang et al., NeurIPS 2021, arXiv 2110.00218"
    fidelity = AGREES_WITH_PYTORCH_OOD
    compares_classes = True

    def compute(self, outputs: Outputs) -> Tensor:
        p = softmax(outputs.logits)
        return p.sub_(1 / p.shape[1]).abs_().sum(1) * outputs.features.abs().double().sum(1)


@register_score("grad_uncertainty")
class GradientUncertainty(Score):
    """|K p - 1|^2 |h|^2: in closed form, the squared gradient in W of -sum_k log p_k."""

    title = "Gradient uncertainty"
    summary = "The squared size of the last layer's gradient towards a label that names every class"
    source = "Lee and AlRegib, ICIP 2020, arXiv 2008.08030"
    fidelity = f"{AGREES_WITH_PYTORCH_OOD}, for the last layer alone"
    compares_classes = True

    def compute(self, outputs: Outputs) -> Tensor:
        p, features = softmax(outputs.logits), outputs.features.double()
        gradient = p.shape[1] * p - 1
        return (gradient * gradient).sum(1) * (features * features).sum(1)


@register_score("odin")
class Odin(MaxSoftmax):
    """max_k softmax(z(x') / T)_k, where x' is the image after a small step towards its predicted class.

    Call `perturb`, run the network on the result, and score those outputs.

    Args:
        temperature: T, above 0.
        epsilon: How far a value moves, for pixels from 0 to 1.
    """

    title = "ODIN"
    summary = "The largest softened probability after nudging the image towards its predicted class"
    source = "Liang et al., ICLR 2018, arXiv 1706.02690"
    perturbs_input = True
    exportable = False  # The graph would need the network's backward pass.

    temperature: Positive = 1000.0
    epsilon: NonNegative = 0.0014

    def perturb(self, network: Callable[[Tensor], Tensor], inputs: Tensor, std: Tensor) -> Tensor:
        """x - epsilon sign(dL / dx) / std, with L = -log softmax(z(x) / T)_m.

        `network` maps normalised N x C x H x W images to logits; `std` is each channel's, on the 0-1 scale.
        """

        def loss(images: Tensor) -> Tensor:
            logits = network(images).double() / self.temperature
            # Only the sign counts. Times T and summed, the loss keeps its gradient clear of half-precision underflow.
            return self.temperature * functional.cross_entropy(logits, logits.argmax(1), reduction="sum")

        step = self._direction(input_gradient(loss, inputs))
        return inputs.detach() - self.epsilon * step / std.to(inputs).reshape(-1, 1, 1)

    def _direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()


@register_score("iodin")
class OneValueOdin(Odin):
    """ODIN, in which only the image's value with the largest gradient moves."""

    title = "iODIN"
    summary = "ODIN that nudges only the most important value of the image"
    source = "Regmi, 2024, arXiv 2411.10794"
    fidelity = AGREES_WITH_OPENOOD

    def _direction(self, gradient: Tensor) -> Tensor:
        flat = gradient.flatten(1)
        chosen = torch.zeros_like(flat).scatter_(1, flat.abs().argmax(1, keepdim=True), 1)
        return gradient.sign() * chosen.view(gradient.shape)
