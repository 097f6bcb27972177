_base_ = ["_resnet50.py", "../_base_/datasets/aircraft_vs_cub.py"]

model = dict(head=dict(num_classes=50))
