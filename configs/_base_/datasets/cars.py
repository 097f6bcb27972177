_base_ = ["loaders.py"]

data_name = "cars"
# The paper gives the split and the image size. The augmentation and the batch are those of the authors' scripts (see
# ../schedules/paper.py).
test_pipeline = [dict(type="LoadPhoto", short_side=224), dict(type="Resize", scale=224), dict(type="PackOpenSetInputs")]
train_pipeline = [
    *test_pipeline[:-1],
    dict(type="RandomFlip", prob=0.5),
    dict(type="NumpyToPIL", to_rgb=True),  # MMPretrain's own ColorJitter overflows as it shifts the hue.
    dict(type="torchvision/RandomRotation", degrees=30),
    dict(type="torchvision/ColorJitter", brightness=0.5, contrast=0.5, saturation=0.5, hue=0.5),
    dict(type="PILToNumpy", to_bgr=True),
    dict(type="PackOpenSetInputs"),
]

source = dict(type="OpenSetCars", data_root="data/stanford_cars")
train_dataloader = dict(batch_size=16, dataset=dict(**source, pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(**source, pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(**source, pipeline=test_pipeline))

custom_hooks = [dict(type="CalibrationHook", rule="paper", accept=0.9)]  # The paper sets its threshold this way.
