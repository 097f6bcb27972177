_base_ = ["resnet50_aircraft_vs_cars.py", "../_base_/authors.py"]

param_scheduler = [{**_base_.param_scheduler[0], "cycles": 3}]
