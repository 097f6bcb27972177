# The paper's Table VI: the number u of reserved logits.
configs = ["swinb_aircraft"]
methods = ["rcd"]
seeds = [0, 1, 2]
grid = {"model.head.num_reserved": [0, 64, 256, 1024, 2048]}
