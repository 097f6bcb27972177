"""The study's RCD on images with swapped backgrounds, against worked examples and a network of timm's own."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.study.background_swap import with_swapped_backgrounds
from rcd_mm.engine.rcd_loop import rcd_stages
from tests.models.parts import CLASSES, build, copy_of_state, differences, randn, reached_by
from tests.tiny import BACKBONE

IMAGES, LABELS = randn(4, 3, 96, 96), torch.tensor([2, 0, 1, 0])
STAGES = {stage.name: stage for stage in rcd_stages(2, 1, 1, warmup_epochs=1)}


def swapping(stage="step1/deconfound", **options):
    torch.manual_seed(0)
    config = {
        "type": "BackgroundSwapRCDClassifier",
        "backbone": {"type": "TimmEncoder", "model_name": BACKBONE, "pretrained": False},
        "neck": {"type": "CounterfactualPoolNeck"},
        "head": {"type": "ExpandedLinearHead", "num_classes": CLASSES, "num_reserved": 5},
    }
    model = build(config | options).train()
    model.enter_stage(STAGES[stage])
    return model


def test_a_worked_swap():
    images = torch.tensor([[1.0, 2, 3, 4], [5, 6, 7, 8]]).view(2, 1, 2, 2)
    evidence = torch.tensor([[9.0, 8, 0, 1], [-1, -4, -2, -3]]).view(2, 2, 2)
    # The first keeps its top row and the second its left column. Neither keeps the last pixel, so they exchange it.
    assert with_swapped_backgrounds(images, evidence, 0.5).flatten(1).tolist() == [[1, 2, 0, 8], [5, 0, 7, 4]]


@given(st.integers(0, 2**16), st.floats(0.01, 1))
def test_an_image_keeps_its_share_and_shows_nothing_that_another_keeps(seed, kept):
    images = torch.arange(1.0, 301).view(3, 1, 10, 10)
    swapped = with_swapped_backgrounds(images, randn(3, 10, 10, seed=seed), kept)
    own = swapped == images
    assert own.float().mean((1, 2, 3)).tolist() == pytest.approx([kept] * 3, abs=0.0101)
    assert not set(swapped[~own].tolist()) & set(images[own].tolist())


def test_the_evidence_is_the_class_activation_map():
    model, network = swapping(), timm.create_model(BACKBONE, num_classes=0).eval()
    network.load_state_dict(model.backbone.network.state_dict())
    pairs = zip(network.forward_features(IMAGES), model.head.fc.weight[LABELS], strict=True)
    expected = torch.stack([(feature_map * weight[:, None, None]).sum(0) for feature_map, weight in pairs])
    torch.testing.assert_close(model.evidence(IMAGES, LABELS), expected, atol=1e-4, rtol=1e-4)


def test_looking_for_it_changes_no_statistic_and_no_mode():
    model = swapping()
    model.neck.eval()
    state, modes = copy_of_state(model), [module.training for module in model.modules()]
    model.evidence(IMAGES, LABELS)
    assert not differences(state, model.state_dict())
    assert modes == [module.training for module in model.modules()]


@pytest.mark.parametrize("stage", STAGES)
def test_the_losses_are_rcds_and_only_a_stage_of_the_backbone_sees_swapped_images(stage):
    model, ordinary = swapping(stage, kept=0.3), swapping(stage, type="RCDClassifier")
    swapped = with_swapped_backgrounds(IMAGES, model.evidence(IMAGES, LABELS), 0.3)
    seen = IMAGES if stage.endswith("counterfactual") else swapped
    assert not torch.equal(swapped, IMAGES)
    torch.testing.assert_close(model.batch_loss(IMAGES, LABELS), ordinary.batch_loss(seen, LABELS), atol=0, rtol=0)


def test_in_half_precision_the_gradient_reaches_what_it_reaches_in_rcd():
    reached = []
    for model in swapping(), swapping(type="RCDClassifier"):
        with torch.autocast("cpu", torch.bfloat16):
            reached.append(reached_by(model.batch_loss(IMAGES, LABELS)["loss_ce"], model))
    assert "backbone.network.conv1.0.weight" in reached[0]
    assert reached[0] == reached[1]
