"""Trains background images towards a uniform prediction. They come from a folder named `unknown`, or --background."""

method = dict(
    name="entropic",
    title="Entropic open-set",
    source="Dhamija et al., 2018",
    fidelity="checked against the authors' code",
    ours="The recipe, the missing bias and the score.",
    extra_data=True,
)

model = dict(
    type="OpenSetClassifier",
    head=dict(type="OpenSetLinearHead", bias=False, loss=dict(type="EntropicOpenSetLoss")),
    score="msp",
)
train_cfg = dict(type="StagedTrainLoop")
train_dataloader = dict(dataset=dict(background=True))
