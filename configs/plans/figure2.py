# The paper's Figure 2: the weights of NC and PCL.
configs = ["swinb_aircraft"]
methods = ["rcd"]
seeds = [0]
grid = {"model.loss_nc.loss_weight": [0, 0.01, 0.1, 1, 10], "model.loss_pcl.loss_weight": [0, 0.01, 0.1, 1, 10]}
