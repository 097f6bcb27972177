# The paper's cross-data-set setting: Aircraft's known classes against all test images of Stanford Cars.
_base_ = ["aircraft.py"]

data_name = "aircraft_vs_cars"
test_dataloader = dict(
    dataset=dict(own_unknowns=False, unknown=dict(cars=dict(type="OpenSetCars", data_root="data/stanford_cars")))
)
