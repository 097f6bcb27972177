# Waterbirds with the spurious unknowns of Ming et al. (AAAI 2022): its kinds of background, without a bird.
# The values are the defaults of github.com/deeplearning-wisc/Spurious_OOD.
_base_ = ["method.py", "../_base_/datasets/loaders.py", "../_base_/runtime.py"]

data_name, backbone_name = "waterbirds", "resnet18"
model = dict(
    backbone=dict(type="TimmEncoder", model_name="resnet18.tv_in1k", pretrained=True), head=dict(num_classes=2)
)
optim_wrapper = dict(optimizer=dict(type="Adam", lr=1e-4, weight_decay=0.005))
param_scheduler = [dict(type="WarmupCosineLR", warmup=0, floor=0.001, by_epoch=False)]
auto_scale_lr = dict(base_batch_size=256)
train_cfg = dict(epochs=30)

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="RandomResizedCrop", scale=224, crop_ratio_range=(0.7, 1.0), backend="pillow"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackOpenSetInputs"),
]
test_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Resize", scale=256, backend="pillow"),
    dict(type="CenterCrop", crop_size=224),
    dict(type="PackOpenSetInputs"),
]
source = dict(type="OpenSetWaterbirds", data_root="data/waterbird_complete95_forest2water2")
train_dataloader = dict(batch_size=256, dataset=dict(**source, pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(**source, pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(**source, pipeline=test_pipeline, unknown=dict(spurious="data/placesbg")))
test_evaluator = [*_base_.test_evaluator, dict(type="WorstGroupAccuracy")]
custom_hooks = [dict(type="CalibrationHook", rule="conformal")]
