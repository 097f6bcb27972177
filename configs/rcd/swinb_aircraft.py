# The paper's main result: 600 epochs in steps of 24 images at a rate of 2e-4, on one GPU of 16 GB or on several.
# The rate is the paper's, and the epochs, batch and augmentation are those of the authors' scripts. The schedule, the
# clipping, the stages' lengths, the normalisation and the held-out tenth are ours. The bases give each value's source.
_base_ = ["_swinb.py", "../_base_/datasets/aircraft.py"]

model = dict(head=dict(num_classes=50))
