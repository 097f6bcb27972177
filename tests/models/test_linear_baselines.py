"""What sets apart each baseline that is a loss, a pipeline or a score over the plain head."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import DefaultScope
from mmpretrain.registry import TRANSFORMS

from rcd_mm.apis.configs import load_config
from rcd_mm.models.losses.cross_entropy import EntropicOpenSetLoss, LogitNormLoss
from rcd_mm.osr.scores import build_score
from rcd_runtime.utils.constants import UNKNOWN
from tests.models.parts import CLASSES, build, classifier, labelled, randn

LABELS = torch.tensor([0, 1, 2, 0])
seeds = st.integers(0, 2**16)
close = torch.testing.assert_close


def cross_entropy(logits):
    return (logits.exp().sum(1).log() - logits[range(len(LABELS)), LABELS]).mean()


def scores_before_and_after_raising_the_biases(model, score):
    features = randn(4, model.head.in_channels)
    before = score(model.infer(features))
    model.head.fc.bias.data += 5
    return before.float(), score(model.infer(features)).float()


def test_plain_is_cross_entropy_and_its_score_follows_the_biases():
    model = classifier("plain")
    features = randn(4, model.head.in_channels)
    close(model(features, labelled(LABELS), mode="loss"), {"loss_ce": cross_entropy(model.head.fc(features))})
    before, after = scores_before_and_after_raising_the_biases(model, model.decision.score)
    close(after, before + 5)
    close(*scores_before_and_after_raising_the_biases(model, build_score("msp")))


@pytest.mark.parametrize(("data", "smoothing", "level"), [("aircraft", 0.2, 15), ("cub", 0.3, 30)])
def test_ce_plus_has_a_finite_optimum_and_each_data_sets_settings(data, smoothing, level):
    cfg = load_config(f"ce_plus/resnet50_{data}")
    classes = cfg.model.head.num_classes
    logits = torch.zeros(1, classes, dtype=torch.float64)
    logits[0, 7] = math.log((1 - smoothing) * (classes - 1) / smoothing)
    build(cfg.model.head.loss)(logits.requires_grad_(), torch.tensor([7])).backward()
    assert logits.grad.abs().max() < 1e-7
    augment = cfg.train_dataloader.dataset.pipeline[1]
    assert (augment.num_policies, augment.magnitude_level, augment.total_level) == (2, level, 30)
    assert (cfg.train_cfg.epochs, cfg.param_scheduler[0].cycles, cfg.param_scheduler[0].floor) == (600, 3, 0.001)
    assert cfg.param_scheduler[0].warmup * 600 == pytest.approx(10)


def apply_operation(augment, policy, image):
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        transform = TRANSFORMS.build({**augment, "policies": [policy], "num_policies": 1})
    return transform({"img": image.copy()})["img"]


@pytest.mark.parametrize("data", ["aircraft", "cub"])
def test_ce_plus_operations_always_act_and_grow_in_the_authors_direction(data):
    augment = load_config(f"ce_plus/resnet50_{data}").to_dict()["train_dataloader"]["dataset"]["pipeline"][1]
    np.random.seed(0)
    image = np.random.randint(20, 230, (48, 48, 3), dtype=np.uint8)
    assert len(augment["policies"]) == 16
    results = {}
    for policy in augment["policies"]:
        draws = [apply_operation(augment, policy, image) for _ in range(6)]
        assert {(draw.shape, draw.dtype) for draw in draws} == {(image.shape, image.dtype)}
        assert len({np.array_equal(draw, image) for draw in draws}) == 1, policy
        results[policy["type"]] = draws[0]
    bits, threshold, factor = {"aircraft": (2, 128, 1.0), "cub": (4, 256, 1.9)}[data]
    assert np.array_equal(results["Posterize"], image >> (8 - bits) << (8 - bits))
    assert np.array_equal(results["Solarize"], np.where(image.astype(int) < threshold, image, 255 - image))
    assert np.allclose(results["Brightness"], (factor * image).clip(0, 255), atol=1)


def test_trans_aug_holds_only_mild_operations_and_no_smoothing():
    cfg = load_config("trans_aug/resnet18_folders")
    steps = {step.pop("type"): step for step in cfg.to_dict()["train_dataloader"]["dataset"]["pipeline"][1:-1]}
    assert list(steps) == ["RandomResizedCrop", "RandomFlip", "Rotate", "ColorJitter"]
    assert steps["RandomResizedCrop"] == {"scale": 128, "crop_ratio_range": (0.6, 1.0)}
    assert steps["ColorJitter"] == {"brightness": 0.2, "contrast": 0.2, "saturation": 0.2}
    logits = randn(4, CLASSES)
    close(build(cfg.model.head.loss)(logits, LABELS), cross_entropy(logits))

    rotation = TRANSFORMS.build({"type": "Rotate", **steps["Rotate"]})
    np.random.seed(0)
    angles = [rotation.random_magnitude() for _ in range(200)]
    assert 0 <= min(angles) < 1
    assert 14 < max(angles) <= 15


def test_trans_aug_scores_by_the_softmax():
    model = classifier("trans_aug")
    before, after = scores_before_and_after_raising_the_biases(model, model.decision.score)
    close(after, before)
    assert ((before >= 1 / CLASSES) & (before <= 1)).all()


@given(seeds, st.floats(0.01, 1000))
def test_logitnorm_ignores_the_length_of_the_logits(seed, factor):
    logits = randn(4, CLASSES, seed=seed).double()
    expected = cross_entropy(torch.stack([row / (0.04 * math.hypot(*row)) for row in logits]))
    close(LogitNormLoss()(factor * logits, LABELS), expected, atol=1e-3, rtol=1e-3)


@given(seeds, st.integers(2, 9))
def test_a_background_images_entropic_loss_is_least_at_equal_logits(seed, classes):
    loss, background = EntropicOpenSetLoss(), torch.tensor([UNKNOWN])
    assert loss(torch.full((1, classes), 3.0), background).item() == pytest.approx(math.log(classes))
    assert loss(randn(1, classes, seed=seed).double(), background) > math.log(classes)


def test_the_entropic_loss_averages_known_and_background_images_together():
    logits = torch.tensor([[0.8, 0.2], [0.1, 0.9]]).log()
    expected = (-math.log(0.2) - (math.log(0.1) + math.log(0.9)) / 2) / 2
    assert EntropicOpenSetLoss()(logits, torch.tensor([1, UNKNOWN])).item() == pytest.approx(expected)
