# Written by `python tools/write_method_folders.py` from method.py and ../plain/swinb_cars.py.
_base_ = ["method.py", "../_base_/schedules/paper.py", "../_base_/runtime.py", "../_base_/datasets/loaders.py"]

test_pipeline = [dict(type="LoadPhoto", short_side=224), dict(type="Resize", scale=224), dict(type="PackOpenSetInputs")]
train_pipeline = [
    dict(type="LoadPhoto", short_side=256),
    dict(type="RandomResizedCrop", scale=224, crop_ratio_range=(0.6, 1.0)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="Rotate", magnitude_range=(0, 15), magnitude_level=10, magnitude_std="inf", prob=1.0),
    dict(type="ColorJitter", brightness=0.2, contrast=0.2, saturation=0.2),
    dict(type="PackOpenSetInputs"),
]
custom_hooks = [dict(type="CalibrationHook", rule="paper", accept=0.9)]
model = dict(
    head=dict(num_classes=98),
    backbone=dict(
        type="TimmEncoder", model_name="swin_base_patch4_window7_224.ms_in22k", img_size=224, pretrained=True
    ),
)
train_cfg = dict(epochs=600)
optim_wrapper = dict(optimizer=dict(lr=0.0002), accumulative_counts=1)
auto_scale_lr = dict(base_batch_size=16)
backbone_name = "swinb"
paper = dict(image_size=224, pretraining="swin_base_patch4_window7_224.ms_in22k")
train_dataloader = dict(
    batch_size=16, dataset=dict(type="OpenSetCars", data_root="data/stanford_cars", pipeline=train_pipeline)
)
val_dataloader = dict(dataset=dict(type="OpenSetCars", data_root="data/stanford_cars", pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(type="OpenSetCars", data_root="data/stanford_cars", pipeline=test_pipeline))
data_name = "cars"
source = dict(type="OpenSetCars", data_root="data/stanford_cars")
