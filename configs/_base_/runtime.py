custom_imports = dict(imports=["rcd_mm"])
default_scope = "mmpretrain"

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    pad_logs=dict(type="PadLogsHook"),
    param_scheduler=dict(type="ParamSchedulerHook"),
    checkpoint=dict(type="SafeCheckpointHook", interval=1, max_keep_ckpts=2),
    results=dict(type="ResultsHook"),
    visualization=dict(type="OpenSetVisualizationHook", enable=False),
)
visualizer = dict(type="UniversalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
env_cfg = dict(cudnn_benchmark=True, dist_cfg=dict(backend="nccl"))
log_level = "INFO"
randomness = dict(seed=0)
load_from = None
resume = False

val_cfg = dict()
val_evaluator = dict(type="Accuracy", topk=(1,))
test_cfg = dict(type="OpenSetTestLoop")
test_evaluator = [dict(type="OSRMetric"), dict(type="OSCRMetric"), dict(type="OpenSetMacroF1")]
