# Your own class folders with a planted confounder, sized for a CPU: pass --data-root. We chose these values.
_base_ = ["resnet18_folders.py"]

train_cfg = dict(epochs=6)
train_pipeline = _base_.train_pipeline
test_pipeline = _base_.test_pipeline
train_pipeline[0]["short_side"] = test_pipeline[0]["short_side"] = 110
train_pipeline[1]["crop_size"] = test_pipeline[1]["crop_size"] = 96
train_dataloader = dict(batch_size=16, dataset=dict(planted_border=0.95, pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(planted_border=0.95, pipeline=test_pipeline))
test_evaluator = [*_base_.test_evaluator, dict(type="WorstGroupAccuracy")]
