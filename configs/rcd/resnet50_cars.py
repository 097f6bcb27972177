_base_ = ["_resnet50.py", "../_base_/datasets/cars.py"]

paper = dict(image_size=224)
model = dict(backbone=dict(img_size=224), head=dict(num_classes=98))
optim_wrapper, auto_scale_lr = dict(accumulative_counts=1), dict(base_batch_size=16)  # A step is one batch, as theirs.
