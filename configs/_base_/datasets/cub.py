_base_ = ["aircraft.py"]

data_name = "cub"
source = dict(type="OpenSetCUB", data_root="data/CUB_200_2011")
train_dataloader = dict(dataset=source)
val_dataloader = dict(dataset=source)
test_dataloader = dict(dataset=source)
