# The paper's Table II: CUB.
_base_ = ["_paper.py"]

groups = [
    dict(configs=["resnet50_cub"], methods=_base_._on_resnet50),
    dict(configs=["swinb_cub"], methods=_base_._on_swinb),
]
