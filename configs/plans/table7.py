# The paper's Table VII: the number T of steps, which share one budget of epochs.
configs = ["swinb_aircraft"]
methods = ["rcd"]
seeds = [0, 1, 2]
grid = {"model.neck.num_steps": [1, 2, 3, 4]}
