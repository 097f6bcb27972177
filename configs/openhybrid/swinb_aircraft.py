# Written by `python tools/write_method_folders.py` from method.py and ../plain/swinb_aircraft.py.
_base_ = ["method.py", "../_base_/runtime.py", "../_base_/datasets/aircraft.py"]

param_scheduler = [dict(type="WarmupCosineLR", warmup=0.016666666666666666, floor=0.001, by_epoch=False)]
model = dict(
    head=dict(num_classes=50),
    backbone=dict(
        type="TimmEncoder", model_name="swin_base_patch4_window7_224.ms_in22k", img_size=448, pretrained=True
    ),
)
train_cfg = dict(epochs=600)
optim_wrapper = dict(
    optimizer=dict(type="SGD", momentum=0.9, weight_decay=0.0001, lr=0.0002),
    accumulative_counts=4,
    clip_grad=dict(max_norm=10.0),
)
auto_scale_lr = dict(base_batch_size=24)
backbone_name = "swinb"
paper = dict(image_size=448, pretraining="swin_base_patch4_window7_224.ms_in22k")
