# Written by `python tools/write_method_folders.py` from method.py and ../plain/swinb_aircraft.py.
_base_ = ["method.py", "../_base_/schedules/paper.py", "../_base_/runtime.py", "../_base_/datasets/loaders.py"]

test_pipeline = [dict(type="LoadPhoto", short_side=448), dict(type="Resize", scale=448), dict(type="PackOpenSetInputs")]
custom_hooks = [dict(type="CalibrationHook", rule="paper", accept=0.9)]
model = dict(
    head=dict(num_classes=50),
    backbone=dict(
        type="TimmEncoder", model_name="swin_base_patch4_window7_224.ms_in22k", img_size=448, pretrained=True
    ),
)
train_cfg = dict(epochs=600)
optim_wrapper = dict(optimizer=dict(lr=0.0002))
backbone_name = "swinb"
paper = dict(image_size=448, pretraining="swin_base_patch4_window7_224.ms_in22k")
train_dataloader = dict(
    batch_size=6,
    dataset=dict(type="OpenSetAircraft", data_root="data/fgvc-aircraft-2013b", pipeline=_base_.train_pipeline),
)
val_dataloader = dict(
    dataset=dict(type="OpenSetAircraft", data_root="data/fgvc-aircraft-2013b", pipeline=test_pipeline)
)
test_dataloader = dict(
    dataset=dict(type="OpenSetAircraft", data_root="data/fgvc-aircraft-2013b", pipeline=test_pipeline)
)
data_name = "aircraft"
source = dict(type="OpenSetAircraft", data_root="data/fgvc-aircraft-2013b")
