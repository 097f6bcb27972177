_base_ = ["_resnet50.py", "../_base_/datasets/aircraft_vs_cars.py"]

model = dict(head=dict(num_classes=50))
