# Written by `python tools/write_method_folders.py` from method.py and ../plain/resnet50_cars.py.
_base_ = ["method.py", "../_base_/runtime.py", "../_base_/datasets/loaders.py"]

test_pipeline = [dict(type="LoadPhoto", short_side=224), dict(type="Resize", scale=224), dict(type="PackOpenSetInputs")]
train_pipeline = [
    dict(type="LoadPhoto", short_side=224),
    dict(type="RandAugment", policies=_base_.policies, num_policies=2, magnitude_level=15, total_level=30),
    dict(type="Resize", scale=224),
    dict(type="RandomCrop", crop_size=224, padding=4),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackOpenSetInputs"),
]
custom_hooks = [dict(type="CalibrationHook", rule="paper", accept=0.9)]
model = dict(
    head=dict(num_classes=98),
    backbone=dict(type="TimmEncoder", model_name="resnet50.tv_in1k", img_size=224, pretrained=True),
)
train_cfg = dict(epochs=600)
optim_wrapper = dict(
    optimizer=dict(type="SGD", momentum=0.9, weight_decay=0.0001, lr=0.001),
    accumulative_counts=1,
    clip_grad=dict(max_norm=10.0),
)
auto_scale_lr = dict(base_batch_size=16)
backbone_name = "resnet50"
paper = dict(image_size=224, pretraining="resnet50.tv_in1k")
train_dataloader = dict(
    batch_size=16, dataset=dict(type="OpenSetCars", data_root="data/stanford_cars", pipeline=train_pipeline)
)
val_dataloader = dict(dataset=dict(type="OpenSetCars", data_root="data/stanford_cars", pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(type="OpenSetCars", data_root="data/stanford_cars", pipeline=test_pipeline))
data_name = "cars"
source = dict(type="OpenSetCars", data_root="data/stanford_cars")
