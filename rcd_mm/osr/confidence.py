"""The probability that the closest class is the right one, by temperature scaling (Guo et al., 2017).

confidence = softmax(best_logits / temperature)[0]

Only the t largest logits take part, so a confidence is never below 1 / t.
"""

import torch
from torch import Tensor

from rcd_mm.osr.answers import Answers
from rcd_runtime.utils.constants import UNKNOWN

HIGHEST_LOG_ODDS = 25.0
"""The most that a wide lead over the second class may reach. Past 36, float64 rounds every confidence to 1."""

_WIDE_LEAD_QUANTILE = 0.99
_SEARCH_SPAN = 1e4
_SEARCH_STEPS = 2592
"""The temperature is rounded to these steps of 0.36%, so that the last digits of the logits hardly move it."""


def confidence(best_logits: Tensor, temperature: float) -> Tensor:
    """Each photo's probability of its closest class, in float64, from N x t logits with the largest first.

    >>> confidence(torch.tensor([[2.0, 2.0], [2.0, 0.0]]), 1.0).round(decimals=4).tolist()
    [0.5, 0.8808]
    """
    return 1 / (1 + odds_against(best_logits, temperature))


def odds_against(best_logits: Tensor, temperature: float) -> Tensor:
    """The odds that the closest class is wrong. Unlike a confidence near 1, they keep their digits in float32."""
    logits = best_logits.double()
    return ((logits[:, 1:] - logits[:, :1]) / temperature).exp().sum(dim=1)


def fit_temperature(answers: Answers, labels: Tensor) -> float:
    """The temperature at which `confidence` best predicts whether the closest class is right, by log loss.

    Photos of no class are ignored. One pseudo-error, shared among all photos, keeps the temperature above zero when
    every answer is right. If no photo has a lead over a second class, the temperature is 1.
    """
    from scipy.optimize import minimize_scalar

    is_known = labels != UNKNOWN
    logits = answers.best_logits[is_known].double()
    gaps = logits[:, 1:] - logits[:, :1]
    informative = gaps.isfinite().any(dim=1)
    gaps = gaps[informative]
    if len(gaps) == 0 or not (gaps[:, 0] < 0).any():
        return 1.0
    correct = (answers.closest == labels)[is_known][informative]
    targets = correct.double() * (len(gaps) + 1) / (len(gaps) + 2)

    # The search is relative to the leads, so it suits logits of any scale.
    leads = -gaps[:, 0]
    coldest = float(leads[leads > 0].quantile(_WIDE_LEAD_QUANTILE)) / HIGHEST_LOG_ODDS
    factor = _SEARCH_SPAN ** (1 / _SEARCH_STEPS)

    def log_loss(steps: float) -> float:
        log_odds = -(gaps / (coldest * factor**steps)).logsumexp(dim=1)
        return float(torch.nn.functional.binary_cross_entropy_with_logits(log_odds, targets))

    return coldest * factor ** round(minimize_scalar(log_loss, bounds=(0, _SEARCH_STEPS), options={"xatol": 0.01}).x)
