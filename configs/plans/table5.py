# The paper's Table V: Aircraft against CUB and against Stanford Cars.
_base_ = ["_paper.py"]

groups = [
    dict(configs=["resnet50_aircraft_vs_cub", "resnet50_aircraft_vs_cars"], methods=_base_._on_resnet50),
    dict(configs=["swinb_aircraft_vs_cub", "swinb_aircraft_vs_cars"], methods=_base_._on_swinb),
]
