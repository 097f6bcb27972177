# Does a method lean on a cue that is not the object? Sized for a CPU. Pass --data-root.
configs = ["resnet18_planted_border"]
seeds = [0, 1, 2]
groups = [
    dict(methods=["plain", "rcd", "backmix"]),
    # The control, whose borders say nothing of the class.
    dict(methods=["plain"], grid={"train_dataloader.dataset.planted_border": [0]}),
]
table = dict(metrics=["acc", "worst_group_acc", "auroc", "oscr"])
