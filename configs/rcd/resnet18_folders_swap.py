# RCD on images with swapped backgrounds, for photos whose background gives the class away. docs/rcd.md has the cost.
_base_ = ["resnet18_folders.py"]

method = dict(
    name="rcd_swap",
    title="RCD + swapped backgrounds",
    ours="The counterfactual branches, the stages' lengths, and the swapping, which is not in the paper.",
)
model = dict(type="BackgroundSwapRCDClassifier", kept=0.55)
optim_wrapper = dict(optimizer=dict(lr=0.01))
