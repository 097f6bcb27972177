"""Cross-entropy on logits of a fixed length."""

method = dict(
    name="logitnorm",
    title="LogitNorm",
    source="Wei et al., 2022",
    fidelity="checked against the authors' code",
    ours="The recipe. The temperature and the score are OpenOOD's.",
)

model = dict(
    type="OpenSetClassifier",
    head=dict(type="OpenSetLinearHead", loss=dict(type="LogitNormLoss", temperature=0.04)),
    score="msp",
)
train_cfg = dict(type="StagedTrainLoop")
