# Waterbirds, with the spurious unknowns of Ming et al., who score by energy.
configs = ["resnet18_waterbirds"]
methods = ["plain", "rcd", "backmix", "liu", "chen_mean"]
seeds = [0, 1, 2]
scores = ["energy", "mahalanobis"]
table = dict(metrics=["acc", "worst_group_acc", "auroc/spurious", "fpr95/spurious"])
