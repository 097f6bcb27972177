# Swin-B as the paper trains it. A recipe adds its data.
_base_ = ["method.py", "../_base_/schedules/paper.py", "../_base_/runtime.py"]

backbone_name = "swinb"
# The paper says only that the network is pretrained on ImageNet. The authors' scripts use these weights.
paper = dict(image_size=448, pretraining="swin_base_patch4_window7_224.ms_in22k")
model = dict(backbone=dict(type="TimmEncoder", model_name=paper["pretraining"], img_size=448, pretrained=True))
optim_wrapper = dict(optimizer=dict(lr=2e-4))  # The paper gives this rate.
train_cfg = dict(epochs=600, counterfactual_epochs=2)  # The 600 are the authors' scripts', and the 2 are ours.
