# OpenOOD's benchmarks: one training for each seed, and every score that needs only its features and logits.
methods = ["plain"]
seeds = [0, 1, 2]
scores = "all"
# The values that OpenOOD tries.
_fractions = [0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]
tuned_scores = dict(
    ash=dict(fraction=_fractions),
    gen=dict(gamma=[0.01, 0.1, 0.5, 1, 2, 5, 10], top_classes=[10, 50, 100, 200, 500, 1000]),
    knn=dict(k=[50, 100, 200, 500, 1000]),
    nci=dict(alpha=[0.0001, 0.001, 0.01, 0.1]),
    react=dict(fraction=[0.85, 0.9, 0.95, 0.99]),
    relation=dict(power=[1, 2, 4, 6, 8]),
    scale=dict(fraction=_fractions),
    vim=dict(dimension=[256, 1000]),
)
groups = [
    dict(configs=[f"resnet18_openood_{name}"], data={title: {}})
    for title, name in [("CIFAR-10", "cifar10"), ("CIFAR-100", "cifar100"), ("ImageNet-200", "imagenet200")]
]
table = dict(metrics=["auroc/near", "auroc/far", "fpr95_out/near", "fpr95_out/far"])
