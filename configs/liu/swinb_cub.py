# Written by `python tools/write_method_folders.py` from method.py and ../plain/swinb_cub.py.
_base_ = ["method.py", "../_base_/schedules/paper.py", "../_base_/runtime.py", "../_base_/datasets/cub.py"]

model = dict(
    head=dict(num_classes=100),
    backbone=dict(
        type="TimmEncoder", model_name="swin_base_patch4_window7_224.ms_in22k", img_size=448, pretrained=True
    ),
)
train_cfg = dict(
    epochs=600, stages=[dict(name="context", share=0.03, freezes=("head.fc", "head.gate")), dict(name="debias")]
)
optim_wrapper = dict(optimizer=dict(lr=0.0002))
backbone_name = "swinb"
paper = dict(image_size=448, pretraining="swin_base_patch4_window7_224.ms_in22k")
