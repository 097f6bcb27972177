"""Predictions and finished runs with known properties."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.osr.decision import Decision
from rcd_mm.osr.thresholds import fit_threshold
from rcd_mm.store.results import plotted_rows, read_run, write_test
from rcd_runtime.data.samples import Sample

CLASSES = ("gull", "tern", "wren")
TIER_MEANS = {"easy": -1.0, "medium": -0.3, "hard": 0.4}

# The worked example.
KNOWN, UNKNOWN_SCORES = [9, 8, 7, 7, 5, 4, 4, 2], [7, 5, 4, 3, 1]
SECOND_KNOWN, SECOND_UNKNOWN = [9, 6, 8, 3, 7, 5, 2, 6], [4, 6, 2, 1, 3]
CORRECT = [True, True, True, False, True, True, False, True]


def worked_example(second_method=False):
    """Eight known and five unknown images, whose figures were worked out independently."""
    scores = SECOND_KNOWN + SECOND_UNKNOWN if second_method else KNOWN + UNKNOWN_SCORES
    return Predictions(
        ids=[f"{number:02}.jpg" for number in range(13)],
        tiers=["known"] * 8 + ["all"] * 5,
        labels=[CLASSES[label] for label in (0, 1, 2, 0, 1, 2, 0, 1)] + ["owl"] * 5,
        closest=[CLASSES[label] for label in (0, 1, 2, 1, 1, 2, 2, 1, 0, 1, 2, 0, 2)],
        scores=np.array(scores),
    )


def simulate(skill=1.5, seed=0, known=60, each_tier=20, classes=CLASSES, tiers=TIER_MEANS):
    """One method's answers. Every seed sees the same images, and `skill` is the mean score of the known ones."""
    rng = np.random.default_rng(seed)
    image_tiers = ["known"] * known + [tier for tier in tiers for _ in range(each_tier)]
    labels = [
        classes[row % len(classes)] if tier == "known" else f"{tier} bird" for row, tier in enumerate(image_tiers)
    ]
    difficulty = np.random.default_rng(12345).normal(size=len(labels))
    means = np.array([tiers.get(tier, skill) for tier in image_tiers])
    closest = [
        label if label in classes and rng.random() < 0.85 else classes[rng.integers(len(classes))] for label in labels
    ]
    scores = means + 0.8 * difficulty + 0.6 * rng.normal(size=len(labels))
    return Predictions([f"{row}.png" for row in range(len(labels))], image_tiers, labels, closest, scores)


def shuffled(predictions):
    order = np.random.default_rng(0).permutation(len(predictions.ids))
    return Predictions(*(each if each is None else [each[row] for row in order] for each in vars(predictions).values()))


def make_record(method="rcd", extra_data=False, **changes):
    about = {"name": method, "title": method.upper(), "fidelity": "reconstructed", "source": "A paper", "ours": ""}
    record = {
        "method": about | ({"extra_data": True} if extra_data else {}),
        "score": "max_logit",
        "data": "birds",
        "dataset": {},
        "backbone": "swinb",
        "pretraining": "ImageNet",
        "frozen": False,
        "image_size": 448,
        "epochs": 4,
        "seed": 0,
        "options": {},
        "paper_protocol": False,
        "approximations": [],
        "versions": {"torch": "2.1"},
    }
    return record | changes


def make_run(folder, predictions, *, classes=CLASSES, rule="conformal", image_paths=None, features=None, **record):
    """`record` may also hold `losses`, a `threshold` and an `error_cap`."""
    known = predictions.scores[predictions.known_rows()]
    threshold = record.pop("threshold", fit_threshold(known, 0.9, rule) if len(known) >= 9 else None)
    if threshold and not predictions.verdicts:
        predictions = predictions.at_threshold(threshold.value)
    score = SimpleNamespace(name=record.get("score", "max_logit"), spec=dict)
    decision, losses = Decision(score, threshold, error_cap=record.pop("error_cap", None)), record.pop("losses", ())
    samples = list(map(Sample, image_paths or predictions.ids))
    features = torch.zeros(len(plotted_rows(len(samples))), 1, 2) if features is None else torch.tensor(features)
    write_test(folder, classes, decision, samples, predictions, features, make_record(**record), losses)
    return read_run(folder)


def with_unsure(predictions, threshold, rows):
    verdicts = predictions.at_threshold(threshold).verdicts
    return replace(predictions, verdicts=["unsure" if row in rows else each for row, each in enumerate(verdicts)])
