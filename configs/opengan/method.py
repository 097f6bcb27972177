"""A GAN's discriminator, trained on the features of a finished plain classifier."""

method = dict(
    name="opengan",
    title="OpenGAN",
    source="Kong and Ramanan, 2021",
    fidelity="checked against the authors' code",
    ours="The number of iterations, and the logit as the score. Without background images it may be near chance.",
)

model = dict(type="OpenSetClassifier", head=dict(type="OpenSetLinearHead"), score="opengan")
train_cfg = dict(type="StagedTrainLoop")
