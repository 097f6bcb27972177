"""Take the pretrained Swin-B through all of RCD's stages, on so few kinds of bird that a CPU can afford it.

    python -m benchmarks.swin BIRDS

BIRDS is the folder that `benchmarks.study.build_data` makes.
"""

import argparse
import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.stage_losses import train_and_print_stages
from rcd_mm.apis import configs

KNOWN, UNKNOWN = 4, 3
SIDE = 224  # Below this the last map is smaller than a window, which transformers' Swin refuses.
OPTIONS = {
    "model.backbone.model_name": "microsoft/swin-base-patch4-window7-224",
    "optim_wrapper.optimizer.lr": 0.005,
    "train_dataloader.batch_size": 8,
    "train_cfg.epochs": 3,
    "train_cfg.warmup_epochs": 1,
    "default_hooks.checkpoint.min_seconds": 3600,
    "default_hooks.checkpoint.save_last": False,
}


def _few_kinds(birds: Path, folder: Path) -> Path:
    names = random.Random(0).sample(sorted(path.name for path in (birds / "train").iterdir()), KNOWN + UNKNOWN)
    for part, own in ("train", names[:KNOWN]), ("test", names):
        (folder / part).mkdir(parents=True)
        for name in own:
            (folder / part / name).symlink_to(birds.absolute() / part / name)
    (folder / "split.json").write_text(json.dumps({"known": names[:KNOWN]}), encoding="utf-8")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("birds", type=Path)
    birds, cfg = parser.parse_args().birds, configs.load_config("rcd/resnet18_folders")
    with TemporaryDirectory() as work:
        data = _few_kinds(birds, Path(work, "birds"))
        configs.set_data(cfg, data, data / "split.json")
        configs.set_options(cfg, {**OPTIONS, "work_dir": f"{work}/run"})
        configs.set_image_size(cfg, SIDE)
        for loader in configs.loader_configs(cfg):
            loader.num_workers = 0
        metrics = train_and_print_stages(cfg)
    print(", ".join(f"{name} {metrics[name]:.3f}" for name in ("acc", "auroc/all", "oscr/all")))


if __name__ == "__main__":
    main()
