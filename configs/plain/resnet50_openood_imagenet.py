# OpenOOD's benchmark of ImageNet-1k, for post-hoc scores. Nothing trains: the weights are torchvision's first ones.
_base_ = ["resnet18_openood_imagenet200.py"]

data_name, backbone_name = "openood_imagenet", "resnet50"
model = dict(backbone=dict(depth=50))
train_cfg = dict(type="CheckpointLoop")
load_from = "data/openood/results/pretrained_weights/resnet50_imagenet1k_v1.pth"
train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(benchmark="imagenet"))
