"""Scores of the logits z and their softmax p, with nothing to fit."""

import torch
from torch import Tensor

from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores.base import (
    AGREES_WITH_PYTORCH_OOD,
    Score,
    count_option,
    real_option,
    register_score,
    rows_per_chunk,
)
from rcd_runtime.utils.errors import RCDError


def below_top(logits: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """The largest logit of each row, and a new float64 tensor of (z - largest) / T, on which exp cannot overflow."""
    top = logits.amax(1).double()
    gaps = logits.to(torch.float64, copy=True).sub_(top[:, None])
    return top, gaps if temperature == 1 else gaps.div_(temperature)


def energy(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """T log sum_k exp(z_k / T)."""
    top, gaps = below_top(logits, temperature)
    return top + temperature * gaps.exp_().sum(1).log()


def softmax(logits: Tensor) -> Tensor:
    odds = below_top(logits)[1].exp_()
    return odds.div_(odds.sum(1, keepdim=True))


def require_two_classes(score: Score, logits: Tensor) -> None:
    if logits.shape[1] < 2:
        raise RCDError(f"The score {score.name!r} compares classes and needs two or more. Choose another score.")


class LogitScore(Score):
    """A score that never reads the features."""

    def chunk_rows(self, outputs: Outputs) -> int:
        return rows_per_chunk(outputs.logits.shape[1], outputs.logits.device)


@register_score("max_logit")
class MaxLogit(LogitScore):
    """max_k z_k."""

    summary = "The largest logit"
    source = "Hendrycks et al., ICML 2022, arXiv 1911.11132"
    fidelity = AGREES_WITH_PYTORCH_OOD

    def compute(self, outputs: Outputs) -> Tensor:
        return outputs.logits.amax(1)


@register_score("msp")
class MaxSoftmax(LogitScore):
    """max_k softmax(z / T)_k. Images whose top logit leads by more than 37 T all tie at 1."""

    summary = "The largest softmax probability"
    source = "Hendrycks and Gimpel, ICLR 2017, arXiv 1610.02136"
    fidelity = AGREES_WITH_PYTORCH_OOD

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = real_option("temperature", temperature, positive=True)

    def compute(self, outputs: Outputs) -> Tensor:
        return 1 / below_top(outputs.logits, self.temperature)[1].exp_().sum(1)


@register_score("entropy")
class NegativeEntropy(LogitScore):
    """sum_k p_k log p_k."""

    summary = "Minus the entropy of the softmax"
    source = "Common practice"
    fidelity = AGREES_WITH_PYTORCH_OOD

    def compute(self, outputs: Outputs) -> Tensor:
        gaps = below_top(outputs.logits)[1].clamp_(min=-1000)  # A logit of -inf must add 0, not 0 * inf.
        odds = gaps.exp()
        total = odds.sum(1)
        return odds.mul_(gaps).sum(1) / total - total.log()


@register_score("energy")
class Energy(LogitScore):
    """T log sum_k exp(z_k / T)."""

    summary = "The log-sum-exp of the logits"
    source = "Liu et al., NeurIPS 2020"
    fidelity = AGREES_WITH_PYTORCH_OOD

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = real_option("temperature", temperature, positive=True)

    def compute(self, outputs: Outputs) -> Tensor:
        return energy(outputs.logits, self.temperature)


@register_score("margin")
class LogitMargin(LogitScore):
    """The largest logit minus the second largest."""

    summary = "The lead of the largest logit over the next"
    source = "Common practice"
    fidelity = "the usual definition"

    def check(self, outputs: Outputs) -> None:
        require_two_classes(self, outputs.logits)

    def compute(self, outputs: Outputs) -> Tensor:
        best = outputs.logits.topk(2).values.double()
        return best[:, 0] - best[:, 1]


@register_score("gen")
class GeneralizedEntropy(LogitScore):
    """-sum (p_k (1 - p_k))^gamma over the `top_classes` largest p_k, or over all if there are fewer."""

    summary = "Minus a generalised entropy that magnifies small probabilities"
    source = "Liu et al., CVPR 2023"
    fidelity = AGREES_WITH_PYTORCH_OOD

    def __init__(self, gamma: float = 0.1, top_classes: int = 100) -> None:
        super().__init__()
        self.gamma = real_option("gamma", gamma, positive=True)
        self.top_classes = count_option("top_classes", top_classes)

    def compute(self, outputs: Outputs) -> Tensor:
        best = outputs.logits.argmax(1, keepdim=True)
        p = softmax(outputs.logits)
        # 1 - p rounds to 0 for a confident class, yet its tenth root still counts: add up the other classes instead.
        others = p.scatter(1, best, 0.0).sum(1, keepdim=True)
        spread = (1 - p).scatter_(1, best, others).mul_(p)
        if self.top_classes < p.shape[1]:
            spread = spread.gather(1, outputs.logits.topk(self.top_classes, sorted=False).indices)
        return -spread.log_().mul_(self.gamma).exp_().sum(1)  # This is quicker than `pow`.
