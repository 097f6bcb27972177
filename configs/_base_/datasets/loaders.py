# The paper gives none of these values; we chose them.
# Several processes share the training batch, so a run takes the same steps on any number of GPUs.
train_dataloader = dict(
    batch_size=32,
    drop_last=True,
    num_workers=8,
    persistent_workers=False,  # Lasting workers keep random state that a checkpoint cannot hold.
    worker_init_fn=dict(type="seed_worker"),
    collate_fn=dict(type="default_collate"),
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(part="train", holdout=0.1),
)
val_dataloader = dict(
    batch_size=32,
    num_workers=8,
    persistent_workers=False,
    collate_fn=dict(type="default_collate"),
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(part="holdout", holdout=0.1),
)
test_dataloader = {**val_dataloader, "dataset": dict(part="test")}
