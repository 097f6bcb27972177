# Written by `python tools/write_method_folders.py` from method.py and ../plain/resnet50_aircraft.py.
_base_ = ["method.py", "../_base_/runtime.py", "../_base_/datasets/loaders.py"]

custom_hooks = [dict(type="CalibrationHook", rule="paper", accept=0.9)]
model = dict(
    head=dict(num_classes=50),
    backbone=dict(type="TimmEncoder", model_name="resnet50.tv_in1k", img_size=448, pretrained=True),
)
train_cfg = dict(epochs=600)
optim_wrapper = dict(
    optimizer=dict(type="SGD", momentum=0.9, weight_decay=0.0001, lr=0.001),
    accumulative_counts=4,
    clip_grad=dict(max_norm=10.0),
)
auto_scale_lr = dict(base_batch_size=24)
backbone_name = "resnet50"
paper = dict(image_size=448, pretraining="resnet50.tv_in1k")
train_dataloader = dict(
    batch_size=6,
    dataset=dict(type="OpenSetAircraft", data_root="data/fgvc-aircraft-2013b", pipeline=_base_.train_pipeline),
)
val_dataloader = dict(
    dataset=dict(type="OpenSetAircraft", data_root="data/fgvc-aircraft-2013b", pipeline=_base_.test_pipeline)
)
test_dataloader = dict(
    dataset=dict(type="OpenSetAircraft", data_root="data/fgvc-aircraft-2013b", pipeline=_base_.test_pipeline)
)
data_name = "aircraft"
source = dict(type="OpenSetAircraft", data_root="data/fgvc-aircraft-2013b")
