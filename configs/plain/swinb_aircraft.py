_base_ = ["_swinb.py", "../_base_/datasets/aircraft.py"]

model = dict(head=dict(num_classes=50))
