_base_ = ["_resnet50.py", "../_base_/datasets/cub.py"]

model = dict(head=dict(num_classes=100))
