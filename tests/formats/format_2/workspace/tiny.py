_base_ = ["configs/rcd/resnet18_folders.py"]

stage = dict(depth=18, stem_channels=4, base_channels=4, num_stages=1, strides=(2,), dilations=(1,), out_indices=(0,))
model = dict(backbone=dict(_delete_=True, type="ResNet_CIFAR", **stage), head=dict(num_reserved=4))
train_cfg = dict(epochs=4, precision="fp32")

pipeline = [
    dict(type="LoadPhoto", short_side=16),
    dict(type="CenterCrop", crop_size=16),
    dict(type="PackOpenSetInputs"),
]
loader = dict(batch_size=12, num_workers=0)
source = dict(data_root="photos", pipeline=pipeline)
train_dataloader = dict(**loader, dataset=dict(**source, holdout=0.2))
val_dataloader = dict(**loader, dataset=source)
test_dataloader = dict(**loader, dataset=source)
