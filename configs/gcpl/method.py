"""The class of the nearest learnt prototype; an image far from all of them is unknown."""

method = dict(
    name="gcpl",
    title="GCPL",
    source="Yang et al., 2018",
    fidelity="checked against the authors' code",
    ours="The projection, prototypes that start at the class means, SGD, and the score. From random weights, raise "
    "`model.head.pull_weight`: features otherwise overshoot their prototypes, and unknown images lie nearer.",
    variants=dict(
        frozen={"optim_wrapper.optimizer.lr": 0.003},  # Higher ones do worse on validation.
        digits={"model.head.pull_weight": 0.1},
    ),
)

model = dict(
    type="OpenSetClassifier",
    # No label smoothing, whatever the recipe: squared distances start far longer than smoothed labels allow.
    head=dict(type="PrototypeHead", channels=128, temperature=1.0, pull_weight=0.001, loss=dict(type="SmoothedCELoss")),
    score="max_logit",
)
train_cfg = dict(type="StagedTrainLoop")
