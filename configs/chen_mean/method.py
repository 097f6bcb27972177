"""Counterfactual analysis that subtracts each class's mean feature."""

method = dict(
    name="chen_mean",
    title="Chen et al. (mean)",
    source="Chen et al., 2021",
    fidelity="reconstructed",
    ours="One mean for each logit, and how the means follow training.",
    approximations=["a method for trajectories, adapted by us to images"],
)

model = dict(type="OpenSetClassifier", head=dict(type="ClassMeanHead"), score="max_logit")
train_cfg = dict(type="StagedTrainLoop")
