_base_ = ["loaders.py"]

data_name = "aircraft"
# The paper gives the split and the image size. The augmentation and the batch are those of the authors' scripts (see
# ../schedules/paper.py). The copyright banner stays, as in other published code.
# Ours: the backbone's own normalisation, where their scripts use CIFAR-10's.
train_pipeline = [
    dict(type="LoadPhoto", short_side=448),
    dict(type="VazeRandAugment", count=2, magnitude=30),
    dict(type="Resize", scale=448),
    dict(type="RandomCrop", crop_size=448, padding=4),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackOpenSetInputs"),
]
test_pipeline = [dict(type="LoadPhoto", short_side=448), dict(type="Resize", scale=448), dict(type="PackOpenSetInputs")]

source = dict(type="OpenSetAircraft", data_root="data/fgvc-aircraft-2013b")
train_dataloader = dict(batch_size=6, dataset=dict(**source, pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(**source, pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(**source, pipeline=test_pipeline))

custom_hooks = [dict(type="CalibrationHook", rule="paper", accept=0.9)]  # The paper sets its threshold this way.
