"""An autoencoder that describes each image by a mixture of exponential power distributions."""

method = dict(
    name="moep_ae",
    title="MoEP-AE-OSR",
    source="Sun, Wang and Dong, 2022",
    fidelity="checked against the authors' code",
    ours="The optimiser and the size of the rebuilt image: 224 px, or 32 px on a frozen backbone.",
    variants=dict(frozen={"model.head.target_size": 32}),
)

model = dict(
    type="OpenSetClassifier",
    head=dict(type="MoEPAutoencoderHead", components=4, channels=256, target_size=224),
    score="max_logit",
)
train_cfg = dict(type="StagedTrainLoop")
