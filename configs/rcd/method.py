"""Recursive Counterfactual Deconfounding."""

method = dict(
    name="rcd",
    title="RCD",
    source="Sun, Wang and Dong, Recursive Counterfactual Deconfounding for Object Recognition",
    fidelity="reconstructed",
    ours="The branches, the pool of constants, the fits of A, what each stage freezes, and the stages' lengths.",
    approximations=["the counterfactual branches are our reconstruction"],
    variants=dict(
        paper={"train_cfg.counterfactual_epochs": 2},
        # The plain stage and the two steps each take about one of that recipe's three cycles.
        authors={"train_cfg.warmup_epochs": 200},
        # These values are not the paper's; they did best on validation (docs/results.md).
        fit={"model.score": "msp"},
        frozen_fit={
            "model.adapter.type": "DeepAdapter",
            "model.score": dict(type="mahalanobis_pp", shrinkage=0.1),
            "optim_wrapper.optimizer.lr": 0.03,
        },
    ),
)

# The paper gives the number of steps T, the number of reserved logits u, both loss weights and the score.
model = dict(
    type="RCDClassifier",
    neck=dict(type="CounterfactualPoolNeck", num_steps=2),
    head=dict(type="ExpandedLinearHead", num_reserved=1024),
    loss_nc=dict(type="NegativeCorrelationLoss", loss_weight=1.0),
    loss_pcl=dict(type="PotentialConfounderLoss", loss_weight=1.0),
    score="max_logit",
)
train_cfg = dict(type="RCDTrainLoop", counterfactual_epochs=1)  # We chose this length.
