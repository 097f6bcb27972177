# Written by `python tools/write_method_folders.py` from method.py and ../plain/resnet50_aircraft.py.
_base_ = ["method.py", "../_base_/runtime.py", "../_base_/datasets/aircraft.py"]

param_scheduler = [dict(type="WarmupCosineLR", warmup=0.016666666666666666, floor=0.001, by_epoch=False)]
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
