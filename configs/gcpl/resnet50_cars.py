# Written by `python tools/write_method_folders.py` from method.py and ../plain/resnet50_cars.py.
_base_ = ["method.py", "../_base_/schedules/paper.py", "../_base_/runtime.py", "../_base_/datasets/cars.py"]

model = dict(
    head=dict(num_classes=98),
    backbone=dict(type="TimmEncoder", model_name="resnet50.tv_in1k", img_size=224, pretrained=True),
)
train_cfg = dict(epochs=600)
optim_wrapper = dict(optimizer=dict(lr=0.001), accumulative_counts=1)
auto_scale_lr = dict(base_batch_size=16)
backbone_name = "resnet50"
paper = dict(image_size=224, pretraining="resnet50.tv_in1k")
