"""Gives the commands an input past each limit of docs/limits.md, and measures how soon it is refused.

The clock starts after the imports, and memory is capped at 2 GB beyond them. Large files are sparse. It needs Linux.
"""

import argparse
import io
import json
import os
import resource
import shutil
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from PIL import Image

from rcd_runtime import cli
from rcd_runtime.utils import limits
from rcd_runtime.utils.tabular import markdown_row, markdown_table

MOST_SECONDS, MOST_BYTES = 1, 2 * 10**9
TINY = ("--backbone", "test_resnet", "--weights", "none", "--image-size", "32")


class Case(NamedTuple):
    title: str
    command: tuple[object, ...]
    cause: str
    """What the refusal must say."""


def run(*words: object) -> tuple[int, str]:
    """The exit status of `rcd`, and all that it printed."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        return cli.main(list(map(str, words))), printed.getvalue()


def written(path: Path, text: str = "", size: int | None = None) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if size:
        os.truncate(path, size)
    return path


def cases(root: Path) -> Iterator[Case]:
    """Write a few photos, their model and the inputs into `root`."""
    photos, model, rng = root / "photos", root / "model", np.random.default_rng(0)
    for number in range(12):
        path = written(photos / "ab"[number % 2] / f"{number}.png")
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(path)
    if run("fit", photos, "--out", model, *TINY)[0]:
        raise SystemExit("The model could not be fitted.")
    fit, photo = ("fit", "--out", root / "out", *TINY), photos / "a" / "0.png"
    train = ("train", "rcd/resnet18_folders", "--work-dir", root / "out", "--data-root", photos)
    deep, too_deep = "[" * 200_000, "nested more deeply"

    def large(name: str, limit: limits.FileLimit) -> Path:
        return written(root / name, size=limit.most + 1)

    def model_with(name: str, limit: limits.FileLimit) -> Path:
        folder = shutil.copytree(model, root / f"large {name}")
        os.truncate(folder / name, limit.most + 1)
        return folder

    def results_with(name: str, text: str = "", size: int | None = None) -> Path:
        written(root / name / "metrics.json", "{}")
        written(root / name / "predictions.csv", "id,tier,label,closest,score\na,known,0,0,1\n")
        return written(root / name / "run.json", text, size).parent

    def plan(name: str, text: str) -> tuple[object, ...]:
        return "bench", written(root / f"{name}.py", f"configs = 'resnet18_folders'\n{text}"), "--list"

    def past(title: str, limit: limits.FileLimit | limits.NumberLimit, *command: object) -> Case:
        is_file = isinstance(limit, limits.FileLimit)
        return Case(title, command, f"limit of {limit} for {limit.what}" if is_file else f"{limit.what} must be from")

    gigabyte, nested = written(root / "1GB.json", "[", 10**9), written(root / "nested.json", deep)
    settings, arrays, table, report = limits.SETTINGS_FILE, limits.ARRAY_FILE, limits.TABLE_FILE, root / "report.html"
    yield past("A split of 1 GB", limits.SPLIT_FILE, *fit, photos, "--split", gigabyte)
    yield Case("A split of 200,000 levels", (*fit, photos, "--split", nested), too_deep)
    yield past("Answers of 1 GB", limits.JSON_ANSWERS, "monitor", model, gigabyte)
    yield Case("Answers of 200,000 levels", ("monitor", model, nested), too_deep)
    yield past("Answers as CSV", table, "monitor", model, large("answers.csv", table))
    yield past("A label file", table, *fit, large("labels.csv", table))
    yield past("A data.yaml", limits.YAML_FILE, *fit, large("data.yaml", limits.YAML_FILE))
    yield Case("A label file of 200,000 levels", (*fit, nested), too_deep)
    yield past("Predictions", table, "metrics", large("predictions.csv", table))
    yield past("An image", limits.IMAGE_FILE, "predict", model, large("photo.jpg", limits.IMAGE_FILE))
    yield past("model.json", settings, "predict", model_with("model.json", settings), photo)
    yield past("model.safetensors", arrays, "predict", model_with("model.safetensors", arrays), photo)
    yield past("An ONNX file", arrays, "predict", large("model.onnx", arrays), photo)
    yield past("A backbone's weights", arrays, *fit, photos, "--weights", large("weights.pth", arrays))
    yield past("A checkpoint", arrays, *train, "--resume", large("epoch_1.pth", arrays))
    yield past("A config", settings, "train", large("config.py", settings))
    yield past("run.json", settings, "report", results_with("large", size=settings.most + 1), "--out", report)
    yield Case("run.json of 200,000 levels", ("report", results_with("deep", deep), "--out", report), too_deep)

    name, thousand = "x" * 100_000, "list(range(1000))"
    labels = written(photos.with_name("long.csv"), f"path,label\n{photo},{name}\n")
    yield past("A class name of 100,000 characters", limits.NAME_LENGTH, *fit, labels)
    split = written(root / "long.json", json.dumps({"known": ["a", name]}))
    yield past("Such a name in a split", limits.NAME_LENGTH, *fit, photos, "--split", split)
    yield past("Such a description", limits.DESCRIPTION_LENGTH, *fit, photos, "--describe", "a", name)
    split = written(root / "many.json", json.dumps({"known": list(range(10**6))}))
    yield past("A million classes", limits.CLASSES, *fit, photos, "--split", split)
    yield past("A plan of a million seeds", limits.RUNS, *plan("seeds", "seeds = list(range(10**6))"))
    yield past("A range of a billion seeds", limits.RUNS, *plan("range", "seeds = range(10**9)"))
    yield past("A million runs", limits.RUNS, *plan("runs", f"seeds = {thousand}\ngrid = dict(a={thousand})"))
    yield past("A million trials", limits.RUNS, *plan("tune", f"tune = dict(grid=dict(a={thousand}, b={thousand}))"))

    yield past("--image-size 2048", limits.IMAGE_SIZE, *fit, photos, "--image-size", 2048)
    yield past("--image-sizes 2048", limits.IMAGE_SIZE, "compare", photos, "--image-sizes", 2048)
    yield past("--epochs", limits.EPOCHS, *fit, photos, "--method", "plain", "--epochs", 10**9)
    yield past("--seed", limits.SEED, *fit, photos, "--seed", 2**32)
    yield past("--batch-size", limits.BATCH, "predict", model, photo, "--batch-size", 10**9)
    yield past("--resamples", limits.RESAMPLES, "metrics", root / "deep" / "predictions.csv", "--resamples", 10**9)
    yield past("--neighbours", limits.NEIGHBOURS, "explain", model, photo, "--neighbours", 10**9)
    yield past("--max-body-mb", limits.SERVER_CAP, "serve", model, "--port", 0, "--max-body-mb", 1e308)
    for key, limit in {
        "train_cfg.epochs": limits.EPOCHS,
        "train_cfg.cached_views": limits.CACHED_VIEWS,
        "train_dataloader.batch_size": limits.BATCH,
        "train_dataloader.num_workers": limits.WORKERS,
        "model.neck.num_steps": limits.RCD_STEPS,
        "model.backbone.img_size": limits.RESIZED_SIDE,
    }.items():
        yield past(key, limit, *train, "--cfg-options", f"{key}={10**9}")
    yield past(
        "Epochs in a config", limits.EPOCHS, "train", written(root / "long.py", "train_cfg = dict(epochs=10**9)")
    )


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__).parse_args()
    for name in cli.commands():
        cli.command_parser(name)
    with TemporaryDirectory() as scratch:
        listed, failures = list(cases(Path(scratch))), 0
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MOST_BYTES, in_use + MOST_BYTES))
        print(markdown_table(["Input", "Seconds", "Refused for its limit"], []))
        for case in listed:
            start = time.perf_counter()
            status, printed = run(*case.command)
            seconds, is_refused = time.perf_counter() - start, status != 0 and case.cause in printed
            print(markdown_row([case.title, f"{seconds:.2f}", "yes" if is_refused else repr(printed[-300:])]))
            failures += not is_refused or seconds > MOST_SECONDS
    if failures:
        raise SystemExit(f"{failures} of {len(listed)} inputs were not refused within {MOST_SECONDS} s.")


if __name__ == "__main__":
    main()
