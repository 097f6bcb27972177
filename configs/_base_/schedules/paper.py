# The paper gives SGD, the weight decay and the rates, but no batch, length or schedule. "Theirs" marks values from
# the same authors' training scripts in github.com/sjy-1995/STAN-OSFGR-code. docs/rcd.md lists every value's source.
optim_wrapper = dict(
    optimizer=dict(type="SGD", momentum=0.9, weight_decay=1e-4),  # The momentum is theirs.
    accumulative_counts=4,  # Theirs: at 448 px, a step is 4 batches of 6.
    clip_grad=dict(max_norm=10.0),  # Theirs on Cars, and ours on the others, where they do not clip.
)
auto_scale_lr = dict(base_batch_size=24)
# Ours. They never change the rate, and test after every epoch. We ship the last epoch, so the rate must have fallen.
param_scheduler = [dict(type="WarmupCosineLR", warmup=1 / 60, floor=0.001, by_epoch=False)]
