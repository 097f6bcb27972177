"""Tiny forms of MMPretrain's own models, and configs that use nothing of this package."""

import csv

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmpretrain.registry import MODELS
from safetensors.torch import load_file

from tests.tiny import KNOWN, SIDE

WIDTH = 16
RESNET = dict(type="ResNet", depth=18, stem_channels=8, base_channels=8, num_stages=2, strides=(1, 2), dilations=(1, 1))
RESNET["out_indices"] = (1,)
SWIN_ARCH = dict(embed_dims=8, depths=[2, 2], num_heads=[1, 2])
VIT_ARCH = dict(embed_dims=WIDTH, num_layers=2, num_heads=2, feedforward_channels=32)
BACKBONES = {
    "resnet": RESNET,
    "swin": dict(type="SwinTransformer", arch=SWIN_ARCH, img_size=SIDE, window_size=4, out_indices=(1,)),
    "swin_v2": dict(
        type="SwinTransformerV2",
        arch={**SWIN_ARCH, "extra_norm_every_n_blocks": 0},
        img_size=SIDE,
        window_size=4,
        out_indices=(1,),
    ),
    "vit": dict(type="VisionTransformer", arch=VIT_ARCH, img_size=SIDE, patch_size=8),
    "convnext": dict(type="ConvNeXt", arch=dict(depths=[1, 1], channels=[8, WIDTH]), out_indices=(1,)),
}
POOLING = dict(type="GlobalAveragePooling")
PIPELINE = [
    dict(type="LoadImageFromFile"),
    dict(type="ResizeEdge", scale=36, edge="short", backend="pillow", interpolation="bicubic"),
    dict(type="CenterCrop", crop_size=SIDE),
    dict(type="PackInputs"),
]


def stock_config(backbone=RESNET, neck=POOLING, head=None, pipeline=PIPELINE, **more):
    head = {"type": "LinearClsHead", "in_channels": WIDTH, "num_classes": len(KNOWN), **(head or {})}
    settings = dict(
        default_scope="mmpretrain",
        model=dict(type="ImageClassifier", backbone=backbone, neck=neck, head=head),
        data_preprocessor=dict(mean=[120, 110, 100], std=[50, 60, 70], to_rgb=True),
        test_dataloader=dict(dataset=dict(type="CustomDataset", pipeline=pipeline)),
    )
    return Config(settings | more, format_python_code=False)


def random_classifier(cfg):
    """No weight or statistic is left at a default, which a model that failed to load would share."""
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        model = MODELS.build({"data_preprocessor": cfg.to_dict().get("data_preprocessor"), **cfg.to_dict()["model"]})
    with torch.no_grad():
        for name, value in [*model.named_parameters(), *model.named_buffers()]:
            if isinstance(value, torch.nn.Parameter) or "running_" in name:
                value += 0.1 * torch.randn_like(value)
    model.eval()
    return model


def save_stock(folder, cfg, model, classes=tuple(KNOWN)):
    """The paths of the config and of a checkpoint in the form that MMPretrain publishes."""
    config, checkpoint = folder / "stock.json", folder / "stock.pth"
    cfg.dump(config)
    torch.save({"state_dict": model.state_dict(), "meta": {"dataset_meta": {"classes": classes}}}, checkpoint)
    return config, checkpoint


def shipped_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name.removeprefix("network."): value for name, value in tensors.items() if name.startswith("network.")}


def assert_model_repeats_its_test(model, folder, photos):
    """The saved model answers as the run's own test did."""
    with open(folder / "predictions.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    answers = model.predict(photos / row["id"] for row in rows)
    scores = torch.tensor([float(row["score"]) for row in rows])
    assert scores.std() > 1e-3
    torch.testing.assert_close(torch.tensor([answer.score for answer in answers]), scores, atol=1e-4, rtol=1e-4)
    assert [answer.closest for answer in answers] == [row["closest"] for row in rows]
