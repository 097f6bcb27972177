# The paper gives SGD and the weight decay; we chose the momentum, the clipping and the schedule.
optim_wrapper = dict(
    optimizer=dict(type="SGD", lr=1e-3, momentum=0.9, weight_decay=1e-4),
    clip_grad=dict(max_norm=5.0),
)
param_scheduler = [dict(type="WarmupCosineLR", warmup=0.1, by_epoch=False)]
auto_scale_lr = dict(base_batch_size=32)
