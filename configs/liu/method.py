"""Subtracts the context that a briefly trained model has learnt."""

method = dict(
    name="liu",
    title="Liu et al.",
    source="Liu et al., 2022",
    fidelity="reconstructed",
    ours="One label an image, linear classifiers and average pooling. The mechanism follows the authors' code.",
    approximations=["a multi-label method, adapted by us to one label"],
    variants=dict(swinb={"train_cfg.stages.0.share": 0.03}),
)

model = dict(type="OpenSetClassifier", head=dict(type="ContextDebiasHead"), score="max_logit")
train_cfg = dict(
    type="StagedTrainLoop",
    stages=[
        dict(name="context", share=0.06, freezes=("head.fc", "head.gate")),
        dict(name="debias"),
    ],
)
