"""A probability for each class, which agrees with the confidence."""

import numpy as np


def class_probabilities(logits: np.ndarray, confidences: np.ndarray, temperature: float) -> np.ndarray:
    """N x k. The closest class has its confidence, and the others share the rest by the softmax of their logits.

    That is the plain softmax unless there are more classes than the few that a confidence is calibrated on.

    >>> class_probabilities(np.log([[1.0, 4, 3]]), np.array([0.6]), 1.0).round(2).tolist()
    [[0.1, 0.6, 0.3]]
    """
    if logits.shape[1] == 1:
        return np.ones(logits.shape)
    is_closest = np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
    others = np.where(is_closest, -np.inf, logits.astype(np.float64))
    odds = np.exp((others - others.max(1, keepdims=True)) / temperature)
    return np.where(is_closest, confidences[:, None], odds * ((1 - confidences) / odds.sum(1))[:, None])
