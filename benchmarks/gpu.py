"""Prove and time the GPU path on generated photos and random weights, and print tables for the manual.

    python -m benchmarks.gpu [--only CHECK ...]

It needs no data set and no download. Without a GPU, `--small` runs the same code on tiny networks, and `--estimate`
gives the memory that the paper's recipes should need.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import mmpretrain
import numpy as np
import timm
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain import ImageClassificationInferencer
from mmpretrain.registry import HOOKS, MODELS
from PIL import Image

import rcd_mm
from benchmarks.comparisons import alternate, in_new_process, rcd, seconds
from rcd_mm.apis import configs
from rcd_mm.apis.runs import train
from rcd_mm.compat import building_parts
from rcd_runtime.utils.errors import cause_of
from rcd_runtime.utils.tabular import markdown_row, markdown_table

ROOT = Path(__file__).parents[1]
COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (200, 50, 40), "yellow": (200, 200, 60)}
DISTINCT_PHOTOS = 8
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
Rows = Iterator[list[str]]


@dataclass(frozen=True)
class Network:
    title: str
    recipe: str
    stock_config: str
    options: dict[str, Any]
    stock_options: dict[str, Any]


@dataclass(frozen=True)
class Size:
    photo: tuple[int, int]
    side: int
    batch: int
    unclocked_steps: int
    clocked_steps: int
    networks: list[Network]
    methods: list[str]


_RESNET, _SWIN = "resnet/resnet50_8xb32_in1k.py", "swin_transformer/swin-base_16xb64_in1k.py"
_NETWORKS = [
    Network("ResNet-50", "resnet50_aircraft", _RESNET, {}, {}),
    Network("Swin-B", "swinb_aircraft", _SWIN, {"fused_attention": True}, {"img_size": 448}),
]
_NARROW = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
_TINY = Network("a narrow ResNet", "resnet50_aircraft", _RESNET, _NARROW, {"base_channels": 8})
FULL = Size((1200, 840), 448, 32, 20, 60, _NETWORKS, [name for name in configs.method_names() if name != "mcm"])
SMALL = Size((60, 42), 32, 8, 1, 3, [_TINY], ["rcd", "kernel"])


def write_photos(root: Path, size: tuple[int, int], count: int) -> Path:
    """Class folders of JPEGs. A class has a few pictures with a sensor's noise, each in many files that differ."""
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder := root / name).mkdir(parents=True)
        for number in range(count // len(COLOURS)):
            path = folder / f"{number}.jpg"
            if number >= DISTINCT_PHOTOS and size[0] > 100:
                path.write_bytes((folder / f"{number % DISTINCT_PHOTOS}.jpg").read_bytes() + bytes(number))
                continue
            blobs = Image.fromarray(rng.normal(colour, 40, (7, 10, 3)).clip(0, 255).astype(np.uint8)).resize(size)
            pixels = np.asarray(blobs) + rng.normal(0, 4, (*size[::-1], 1))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return root


def _now() -> float:
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clocked(Exception):
    """Ends a training once its steps are timed. It carries their seconds."""


@HOOKS.register_module()
class StepClock(Hook):
    """Times the steps of the first epoch that trains the backbone, after some that fill the queues and compile."""

    def __init__(self, unclocked: int, clocked: int) -> None:
        self.unclocked, self.clocked = unclocked, clocked

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        stage = getattr(runner.train_loop, "stage", None)
        if stage and not stage.covers("backbone"):
            return
        if batch_idx + 1 == self.unclocked:
            self.start = _now()
        if batch_idx + 1 == self.unclocked + self.clocked:
            raise Clocked(_now() - self.start)


def _clocked(cfg: Config, size: Size, run: Callable[[Config], Any]) -> float:
    cfg.custom_hooks = [{"type": "StepClock", "unclocked": size.unclocked_steps, "clocked": size.clocked_steps}]
    cfg.update({f"{loop}_{part}": None for loop in ("val", "test") for part in ("cfg", "dataloader", "evaluator")})
    cfg.train_dataloader.update(batch_size=size.batch, num_workers=len(os.sched_getaffinity(0)), pin_memory=HAS_GPU)
    try:
        run(cfg)
    except Clocked as clocked:
        return clocked.args[0]
    raise RuntimeError("The training ended before its steps were timed.")


def _short_recipe(network: Network, size: Size, photos: Path) -> Config:
    cfg = configs.load_config(f"rcd/{network.recipe}")
    cfg.model.backbone.update(pretrained=False, **(network.options if network is _TINY else {}))
    configs.set_image_size(cfg, size.side)
    for dataset in configs.dataset_configs(cfg):
        dataset.update(type="OpenSetFolders", data_root=str(photos), holdout=0)
    cfg.train_cfg.update(epochs=2, counterfactual_epochs=1)
    cfg.default_hooks.checkpoint.update(min_seconds=3600, save_last=False)
    cfg.work_dir = mkdtemp(dir=photos.parent)
    return cfg


def _our_config(network: Network, size: Size, photos: Path) -> Config:
    """The recipe with the options for speed. Each batch is a step, as on the other sides of a race."""
    cfg = _short_recipe(network, size, photos)
    cfg.model.backbone.update(network.options)
    cfg.optim_wrapper.accumulative_counts, cfg.optim_wrapper.optimizer.fused = 1, True
    return cfg


def our_steps(network: Network, size: Size, photos: Path, compiled: bool = False) -> float:
    cfg = _our_config(network, size, photos)
    cfg.compile = compiled
    return _clocked(cfg, size, partial(train, quiet=True))


def bare_steps(network: Network, size: Size, photos: Path) -> float:
    """timm's own network and torch's SGD, in bf16 and channels last, on one batch that lies on the device."""
    torch.backends.cudnn.benchmark = True
    name = _our_config(network, size, photos).model.backbone.model_name
    options = {"img_size": size.side} if "img_size" in network.stock_options else network.options
    model = timm.create_model(name, num_classes=len(COLOURS), **options).to(DEVICE, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=1e-4)
    images = torch.randn(size.batch, 3, size.side, size.side, device=DEVICE).to(memory_format=torch.channels_last)
    labels = torch.randint(len(COLOURS), (size.batch,), device=DEVICE)

    def steps(count: int) -> float:
        start = _now()
        for _ in range(count):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        return _now() - start

    steps(size.unclocked_steps)
    return steps(size.clocked_steps)


def _stock_config(network: Network, size: Size, photos: Path) -> Config:
    cfg = Config.fromfile(Path(mmpretrain.__file__).parent / ".mim" / "configs" / network.stock_config)
    cfg.model.backbone.update(network.stock_options)
    width = 32 * network.stock_options["base_channels"] if "base_channels" in network.stock_options else None
    cfg.model.head.update(num_classes=len(COLOURS), in_channels=width or cfg.model.head.in_channels, topk=(1,))
    cfg.model.train_cfg, cfg.data_preprocessor.num_classes = None, len(COLOURS)
    loading = [{"type": "LoadImageFromFile"}, {"type": "ResizeEdge", "scale": size.side * 8 // 7, "edge": "short"}]
    crop, pack = {"crop_size": size.side}, {"type": "PackInputs"}
    training = [*loading, {"type": "RandomCrop", **crop}, {"type": "RandomFlip", "prob": 0.5}, pack]
    cfg.train_dataloader.dataset = {"type": "CustomDataset", "data_root": str(photos), "pipeline": training}
    cfg.train_dataloader.update(drop_last=True, collate_fn={"type": "default_collate"})
    cfg.test_dataloader.dataset.pipeline = [*loading, {"type": "CenterCrop", **crop}, pack]
    cfg.env_cfg.cudnn_benchmark, cfg.work_dir = True, mkdtemp(dir=photos.parent)
    return cfg


def stock_steps(network: Network, size: Size, photos: Path) -> float:
    """MMPretrain's own network and loop with the same augmentation and optimiser, and with `--amp` on a GPU."""
    cfg = _stock_config(network, size, photos)
    cfg.optim_wrapper = {"optimizer": {"type": "SGD", "lr": 1e-4, "momentum": 0.9, "weight_decay": 1e-4}}
    if HAS_GPU:
        cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    return _clocked(cfg, size, lambda own: Runner.from_cfg(own).train())


def stock_prediction(network: Network, size: Size, photos: Path) -> None:
    inferencer = ImageClassificationInferencer(_stock_config(network, size, photos), pretrained=False, device=DEVICE)
    inferencer(sorted(map(str, photos.glob("*/*"))), batch_size=size.batch)


def _tiny_fit(size: Size, work: Path, out: str, **options: Any) -> rcd_mm.Model:
    options = {"backbone": "test_resnet", "image_size": 32, **options}
    if configs.load_method(options["method"]).method.get("extra_data"):
        options["background"] = work / "background"
    return rcd_mm.fit(work / "small", work / out, weights="none", **options)


def _accuracy(model: rcd_mm.Model, work: Path) -> str:
    photos = sorted((work / "new").glob("*/*"))
    right = sum(each.closest == path.parent.name for each, path in zip(model.predict(photos), photos, strict=True))
    if right < 0.5 * len(photos):
        raise RuntimeError(f"It names only {right} of {len(photos)} photos of plain colours.")
    return f"{right} of {len(photos)} right"


def _command(*words: Any) -> str:
    done = subprocess.run(list(map(str, words)), cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr)[-2000:])
    return done.stdout.strip().rpartition("\n")[2]


def _outcome(work: Callable[[], str]) -> str:
    try:
        return work()
    except Exception as error:  # One fault must not cost the other figures of a borrowed machine.
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return f"FAILED: {cause_of(error, 100)}"


def tests(size: Size, work: Path) -> Rows:
    command = partial(_command, sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/engine", "tests/osr")
    yield ["the tests marked `gpu`", _outcome(command) if HAS_GPU else "not run: there is no GPU"]


def methods(size: Size, work: Path) -> Rows:
    for method in size.methods:
        training = {"finetune": True, "epochs": 4, "cfg_options": {"train_dataloader.num_workers": 0}}
        fit = partial(_tiny_fit, size, work, method, method=method, **({} if method == "kernel" else training))
        yield [f"`fit` and `predict`, `{method}`", _outcome(lambda fit=fit: _accuracy(fit(), work))]


def distributed(size: Size, work: Path) -> Rows:
    def run() -> str:
        cfg = _our_config(_TINY, SMALL, work / "small")
        cfg.train_cfg.update(epochs=10, warmup_epochs=4)
        cfg.optim_wrapper.optimizer.lr = 0.03
        cfg.train_dataloader.update(batch_size=8, num_workers=0)
        cfg.dump(work / "distributed.py")
        launch = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", processes, "--standalone")
        _command(
            *launch, "--local-addr", "127.0.0.1", "tools/train.py", work / "distributed.py", "--launcher", "pytorch"
        )
        return _accuracy(rcd_mm.load(cfg.work_dir), work)

    processes = min(2, torch.cuda.device_count()) or 1
    yield [f"RCD's five stages over {'NCCL' if HAS_GPU else 'gloo'}, with a world of {processes}", _outcome(run)]


def flagships(size: Size, work: Path) -> Rows:
    def run(network: Network) -> str:
        cfg = _short_recipe(network, size, work / "small")
        cfg.train_dataloader.num_workers = 0
        if HAS_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        train(cfg, quiet=True)
        return f"{torch.cuda.max_memory_reserved() / 2**30:.1f} GiB at most" if HAS_GPU else "done"

    for network in size.networks:
        yield [f"every stage of `rcd/{network.recipe}`, on {network.title}", _outcome(partial(run, network))]


def estimated_gib(cfg: Config, images: int) -> float:
    """In float32: the weights, their gradients and momentum, and what the backbone keeps for the backward pass."""
    with building_parts(), torch.device("meta"):
        backbone = MODELS.build({**cfg.model.backbone, "pretrained": False})
    weights = {id(weight.untyped_storage()): weight.untyped_storage() for weight in backbone.parameters()}
    kept = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    side = cfg.model.backbone.img_size
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        backbone(torch.empty(images, 3, side, side, device="meta"))
    return sum(storage.nbytes() for storage in [*(kept | weights).values(), *2 * [*weights.values()]]) / 2**30


def print_estimates() -> None:
    rows = []
    for recipe in ("swinb_aircraft", "resnet50_aircraft", "swinb_cars", "resnet50_cars"):
        cfg = configs.load_config(f"rcd/{recipe}")
        images = cfg.train_dataloader.batch_size
        rows.append([f"`{recipe}`", str(images), f"{estimated_gib(cfg, images):.1f}"])
    print(markdown_table(["Recipe", "Images at once", "GiB in float32, estimated on the meta device"], rows))


def _race(title: str, target: float, ours: list[float], theirs: list[float]) -> list[str]:
    ratio = median(slow / quick for quick, slow in zip(ours, theirs, strict=True))
    return [title, f"{ratio:.2f}x, for a target of {target:g}x ({median(ours):.3g} s against {median(theirs):.3g} s)"]


def training(size: Size, work: Path) -> Rows:
    for network in size.networks:
        sides = [
            partial(in_new_process, side, network, size, work / "large")
            for side in (our_steps, bare_steps, stock_steps)
        ]
        ours, bare, stock = alternate(1, *sides)
        yield _race(f"deconfounding, {network.title}, against a bare timm loop", 0.95, ours, bare)
        yield _race(f"deconfounding, {network.title}, against stock MMPretrain", 1.5, ours, stock)
        if HAS_GPU:
            compiled = in_new_process(our_steps, network, size, work / "large", True)
            yield _race(f"compiled deconfounding, {network.title}, against a bare timm loop", 1.2, [compiled], bare)


def prediction(size: Size, work: Path) -> Rows:
    network, photos = size.networks[0], work / "large"
    cfg = _our_config(network, size, work / "small")
    cfg.train_dataloader.update(batch_size=8, num_workers=0)
    train(cfg, quiet=True)
    options = ("--out", work / "answers.csv", "--batch-size", size.batch, "--precision", "bf16" if HAS_GPU else "fp32")
    ours = partial(in_new_process, seconds, rcd, "predict", cfg.work_dir, photos, *options)
    theirs = partial(in_new_process, seconds, stock_prediction, network, size, photos)
    yield _race(f"`rcd predict`, {network.title}, against MMPretrain's inferencer", 3, *alternate(1, ours, theirs))


CHECKS = {check.__name__: check for check in (tests, methods, distributed, flagships, prediction, training)}


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--small", action="store_true", help="tiny networks and photos, whose times mean nothing")
    parser.add_argument("--estimate", action="store_true", help="only estimate the recipes' memory, with no GPU")
    args = parser.parse_args(words)
    if args.estimate:
        print_estimates()
        return 0
    if not (HAS_GPU or args.small):
        parser.error("torch finds no GPU. Pass --small to try the script itself.")
    size, failed = SMALL if args.small else FULL, False
    device = torch.cuda.get_device_name() if HAS_GPU else "a CPU"
    print(f"On {device} with {os.cpu_count()} cores and torch {torch.__version__}, at {size.side} px.\n")
    print(markdown_table(["Work", "Result"], []))
    with TemporaryDirectory() as folder:
        work = Path(folder)
        write_photos(work / "large", size.photo, size.batch * (size.unclocked_steps + size.clocked_steps + 1))
        write_photos(work / "small", SMALL.photo, 160)
        write_photos(work / "new", (48, 48), 20)
        (work / "background").mkdir()
        for grey in range(0, 256, 16):
            Image.new("L", SMALL.photo, grey).save(work / "background" / f"{grey}.png")
        for name in args.only:

            def print_rows(name: str = name) -> str:
                rows = [print(markdown_row(row), flush=True) or row for row in CHECKS[name](size, work)]
                return "FAILED" if any("FAILED" in row[1] for row in rows) else ""

            if outcome := _outcome(print_rows):
                failed = True
                print(markdown_row([name, outcome]), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
