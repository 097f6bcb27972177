_base_ = ["swinb_aircraft.py", "../_base_/authors.py"]

# The plain stage and the two steps each take about one of the recipe's three cycles.
param_scheduler = [{**_base_.param_scheduler[0], "cycles": 3}]
train_cfg = dict(warmup_epochs=200)
