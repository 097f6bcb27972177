# The paper's Table I: Aircraft.
_base_ = ["_paper.py"]

groups = [
    dict(configs=["resnet50_aircraft"], methods=_base_._on_resnet50),
    dict(configs=["swinb_aircraft"], methods=_base_._on_swinb),
]
