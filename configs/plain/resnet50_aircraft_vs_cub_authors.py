_base_ = ["resnet50_aircraft_vs_cub.py", "../_base_/authors.py"]

param_scheduler = [{**_base_.param_scheduler[0], "cycles": 3}]
