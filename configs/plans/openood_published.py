# The plan openood on OpenOOD's published checkpoints, with ImageNet-1k and the full-spectrum tests. Nothing trains.
_base_ = ["openood.py"]

options = {"train_cfg.type": "CheckpointLoop"}
groups = [
    dict(
        configs=[f"resnet18_openood_{recipe}"],
        data={title: {}},
        seeds=[seed],
        options={"load_from": f"data/openood/results/{folder}_lr0.1_default/s{seed}/best.ckpt"},
    )
    for title, recipe, folder in [
        ("CIFAR-10", "cifar10", "cifar10_resnet18_32x32_base_e100"),
        ("CIFAR-100", "cifar100", "cifar100_resnet18_32x32_base_e100"),
        ("ImageNet-200", "imagenet200", "imagenet200_resnet18_224x224_base_e90"),
        ("ImageNet-200 full-spectrum", "imagenet200_full_spectrum", "imagenet200_resnet18_224x224_base_e90"),
    ]
    for seed in range(3)
] + [
    dict(configs=[f"resnet50_openood_{recipe}"], data={title: {}}, seeds=[0])
    for title, recipe in [("ImageNet-1k", "imagenet"), ("ImageNet-1k full-spectrum", "imagenet_full_spectrum")]
]
