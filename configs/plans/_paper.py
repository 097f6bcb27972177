# The rows of the paper's Tables I to V. It reports single runs; three seeds show how much of a gap is chance.
_on_both = ["plain", "openhybrid", "arpl", "ce_plus", "chen_random", "chen_mean", "liu", "rcd"]
_on_resnet50 = [*_on_both, "opengan", "gcpl", "gmvae", "camv"]
_on_swinb = [*_on_both, "trans_aug", "moep_ae"]
seeds = [0, 1, 2]
