# The paper's Table III: Stanford Cars.
_base_ = ["_paper.py"]

groups = [
    dict(configs=["resnet50_cars"], methods=_base_._on_resnet50),
    dict(configs=["swinb_cars"], methods=_base_._on_swinb),
]
