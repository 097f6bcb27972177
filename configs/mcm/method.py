"""Maximum concept matching: CLIP or SigLIP compares a photo with the class names, and nothing is trained."""

method = dict(
    name="mcm",
    title="MCM",
    source="Ming et al., NeurIPS 2022",
    fidelity="checked against the authors' code",
    ours='The sentence "this is a photo of NAME.", and SigLIP 2 as the default where the authors take CLIP.',
)

model = dict(type="OpenSetClassifier", frozen_backbone=True, adapter=None, head=dict(type="ZeroShotHead"), score="msp")
train_cfg = dict(type="ZeroShotLoop")
