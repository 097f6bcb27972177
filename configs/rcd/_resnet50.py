# ResNet-50 as the paper trains it. A recipe adds its data.
_base_ = ["method.py", "../_base_/schedules/paper.py", "../_base_/runtime.py"]

backbone_name = "resnet50"
# The paper says only that the network is pretrained on ImageNet. We chose these weights.
paper = dict(image_size=448, pretraining="resnet50.tv_in1k")
model = dict(backbone=dict(type="TimmEncoder", model_name=paper["pretraining"], img_size=448, pretrained=True))
optim_wrapper = dict(optimizer=dict(lr=1e-3))  # The paper gives this rate.
train_cfg = dict(epochs=600, counterfactual_epochs=2)  # The 600 are the authors' scripts', and the 2 are ours.
