"""A variational autoencoder with a Gaussian mixture for each class, on the features of a finished plain classifier."""

method = dict(
    name="gmvae",
    title="GMVAE-OSR",
    source="Cao et al., 2021",
    fidelity="reconstructed",
    ours="Features as the target, one centre a class, and all sizes.",
    approximations=["it reconstructs features, not images"],
)

model = dict(type="OpenSetClassifier", head=dict(type="OpenSetLinearHead"), score="gmvae")
train_cfg = dict(type="StagedTrainLoop")
