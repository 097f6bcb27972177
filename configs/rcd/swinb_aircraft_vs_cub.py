_base_ = ["_swinb.py", "../_base_/datasets/aircraft_vs_cub.py"]

model = dict(head=dict(num_classes=50))
