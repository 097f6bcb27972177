"""The peak of the predicted class's activation map, before pooling dilutes it."""

method = dict(
    name="camv",
    title="CAMV-style",
    source="Dai et al., 2021",
    fidelity="reconstructed",
    ours="The whole formula.",
    approximations=["the formula of its score is ours"],
    # The map's mean gives the logits only if all that follows the map is linear.
    variants=dict(frozen={"model.adapter.hidden_channels": 0}),
)

model = dict(type="OpenSetClassifier", head=dict(type="ActivationMapHead", peaks=1), score="head")
train_cfg = dict(type="StagedTrainLoop")
