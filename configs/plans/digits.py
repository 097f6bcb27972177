# A first bench that needs no download: a few minutes on a CPU.
configs = ["rcd/digits"]
methods = ["rcd", "plain", "arpl", "gcpl", "logitnorm"]
seeds = [0, 1, 2]
