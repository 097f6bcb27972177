_base_ = ["swinb_cub.py", "../_base_/authors.py"]

param_scheduler = [{**_base_.param_scheduler[0], "cycles": 3}]
