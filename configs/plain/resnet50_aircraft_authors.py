_base_ = ["resnet50_aircraft.py", "../_base_/authors.py"]

param_scheduler = [{**_base_.param_scheduler[0], "cycles": 3}]
