"""Mild augmentation and the softmax score, meant for a pretrained transformer."""

method = dict(
    name="trans_aug",
    title="Trans-AUG",
    source="Azizmalayeri and Rohban, 2022",
    fidelity="reconstructed",
    ours="The whole list of operations.",
    approximations=["its list of augmentations is ours"],
    variants=dict(frozen={"train_cfg.cached_views": 4}),
)

model = dict(
    type="OpenSetClassifier", head=dict(type="OpenSetLinearHead", loss=dict(type="SmoothedCELoss")), score="msp"
)
train_cfg = dict(type="StagedTrainLoop")

train_pipeline = [
    dict(type="LoadPhoto", short_side=512),
    dict(type="RandomResizedCrop", scale=448, crop_ratio_range=(0.6, 1.0)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="Rotate", magnitude_range=(0, 15), magnitude_level=10, magnitude_std="inf", prob=1.0),
    dict(type="ColorJitter", brightness=0.2, contrast=0.2, saturation=0.2),
    dict(type="PackOpenSetInputs"),
]
