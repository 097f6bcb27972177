# OpenOOD's full-spectrum test, in which ImageNet-V2, -C and -R count as known images.
_base_ = ["resnet50_openood_imagenet.py"]

data_name = "openood_imagenet_full_spectrum"
test_pipeline = _base_.test_pipeline
test_pipeline[1].update(type="ResizeEdgeUnlessCropped")
test_dataloader = dict(dataset=dict(full_spectrum=True, pipeline=test_pipeline))
