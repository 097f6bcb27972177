from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import rcd_mm
from rcd_mm.inspection.regions import Regions, region_weights
from rcd_mm.osr.outputs import Outputs
from tests.tiny import KNOWN, photo


class MeanColour(nn.Module):
    """A backbone whose vector is the mean colour of 8 x 8 patches, which it holds in one of the usual layouts."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.places, self.after_attention = layout, nn.Identity(), nn.ReLU()

    def forward(self, images):
        patches = nn.functional.avg_pool2d(images, 8)
        if self.layout == "channels first":
            return self.places(patches).mean((2, 3))
        if self.layout == "channels last":
            return self.places(patches.movedim(1, -1)).mean((1, 2))
        tokens = self.places(nn.functional.pad(patches.flatten(2).mT, (0, 0, 1, 0)))
        gathered = torch.cat([tokens[:, 1:].mean(1, keepdim=True), tokens[:, 1:]], dim=1)
        return self.after_attention(gathered)[:, 0]


@pytest.mark.parametrize("layout", ["channels first", "channels last", "class token"])
def test_a_regions_weight_is_its_share_in_the_closest_logit(layout):
    backbone, image = MeanColour(layout), torch.zeros(1, 3, 40, 80)
    image[0, 0, :8, 16:32], image[0, 0, 24:32, 64:72], image[0, 2, 8:16, :8] = 1, 0.5, 1
    red_against_blue = torch.tensor([[1.0, -1], [0, 0], [-1, 1]])
    model = SimpleNamespace(backbone=backbone, infer=lambda inputs: Outputs(None, backbone(inputs) @ red_against_blue))
    wanted = np.zeros((5, 10))
    wanted[0, 2:4], wanted[3, 8] = 1, 0.5
    weights = region_weights(model, image)
    assert weights == pytest.approx(wanted)
    assert not backbone.places._forward_hooks


@pytest.mark.parametrize("colour", ["white", "black", "blue", "orangered"])
def test_only_what_counted_has_colour_whatever_the_photos_own(colour):
    weights = np.float32([[0, 0, 0, 0.5, 0.5, 0.5, 1, 1, 1]])
    overlay = np.asarray(Regions(Image.new("RGB", (90, 10), colour), weights).overlay(), dtype=int)
    assert np.ptp(overlay[5, [10, 45, 80]], axis=1) == pytest.approx([0, 0.35 * 255, 0.7 * 255], abs=2)


@pytest.mark.parametrize(("backbone", "side"), [("test_resnet", 2), ("test_vit", 4)])
def test_regions_lie_on_the_backbones_own_grid(backbone, side, tmp_path):
    rng = np.random.default_rng(0)
    images = [photo(colour, rng, (64, 64)) for colour in [*KNOWN.values()] * 3]
    data = rcd_mm.Catalogue.from_memory(train=(images, [*KNOWN] * 3))
    model = rcd_mm.fit(data, tmp_path, backbone=backbone, weights="none", image_size=64)
    explanation = rcd_mm.explain(model, images[0])
    regions = explanation.regions
    assert (regions.weights.shape, regions.weights.max()) == ((side, side), 1)
    assert np.array_equal(regions.seen, images[0])
    # Under the regions lies their key, which runs from grey to the paint.
    key = np.asarray(explanation.picture(), dtype=int)[515, 496:960]
    assert np.ptp(key, axis=1) == pytest.approx(np.linspace(0, 0.7 * 255, 464), abs=2)
