"""Counterfactual analysis that subtracts a random feature."""

method = dict(
    name="chen_random",
    title="Chen et al. (random)",
    source="Chen et al., 2021",
    fidelity="reconstructed",
    ours="The range of the noise, and its mean at test time.",
    approximations=["a method for trajectories, adapted by us to images"],
)

model = dict(
    type="OpenSetClassifier",
    neck=dict(type="CounterfactualPoolNeck", num_steps=1, source=dict(type="RandomCounterfactual", spread=0.1)),
    head=dict(type="OpenSetLinearHead", bias=False),
    score="max_logit",
)
train_cfg = dict(type="StagedTrainLoop")
