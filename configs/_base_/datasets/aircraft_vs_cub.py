# The paper's cross-data-set setting: Aircraft's known classes against all test images of CUB.
_base_ = ["aircraft.py"]

data_name = "aircraft_vs_cub"
test_dataloader = dict(
    dataset=dict(own_unknowns=False, unknown=dict(cub=dict(type="OpenSetCUB", data_root="data/CUB_200_2011")))
)
