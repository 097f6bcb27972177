# Written by `python tools/write_method_folders.py` from method.py and ../plain/resnet50_aircraft.py.
_base_ = ["method.py", "../_base_/schedules/paper.py", "../_base_/runtime.py", "../_base_/datasets/aircraft.py"]

model = dict(
    head=dict(num_classes=50),
    backbone=dict(type="TimmEncoder", model_name="resnet50.tv_in1k", img_size=448, pretrained=True),
)
train_cfg = dict(epochs=600)
optim_wrapper = dict(optimizer=dict(lr=0.001))
backbone_name = "resnet50"
paper = dict(image_size=448, pretraining="resnet50.tv_in1k")
