_base_ = ["_swinb.py", "../_base_/datasets/cub.py"]

model = dict(head=dict(num_classes=100))
