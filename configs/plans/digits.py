# A first bench for a CPU, which needs no download.
configs = ["rcd/digits"]
methods = ["rcd", "plain", "arpl", "gcpl", "logitnorm"]
seeds = [0, 1, 2]
