"""A classifier and a normalising flow on one embedding, whose density is the score."""

method = dict(
    name="openhybrid",
    title="OpenHybrid",
    source="Zhang et al., 2020",
    fidelity="reconstructed",
    ours="All sizes and settings, and the kind of flow.",
    approximations=["a coupling flow stands in for the residual flow"],
)

model = dict(type="OpenSetClassifier", head=dict(type="FlowHead"), score="head")
train_cfg = dict(type="StagedTrainLoop")
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"head.flow": dict(lr_mult=1.0)}))
