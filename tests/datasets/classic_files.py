"""The files of the classic data sets and of OpenOOD, with two made-up images of each class in each part."""

import gzip
import pickle
import struct
from itertools import product

import numpy as np
from PIL import Image
from scipy.io import savemat

from rcd_mm.datasets.openood import SHIFTED, TIERS
from rcd_runtime.data.splits import read_split

CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def pixels(label, side=32):
    """Red gives the label, green the row and blue the column."""
    rows, columns = np.indices((side, side))
    return np.stack([np.full_like(rows, label), rows, columns], axis=2).astype(np.uint8)


def save(path, label, side=32):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(label, side)).save(path, "PNG")


def classes_of(protocol):
    splits = [read_split(f"{protocol}_{number}") for number in range(5)]
    return sorted({name for split in splits for name in (*split.known, *split.tier_by_class)})


def write_mnist(root, zipped=True):
    root.mkdir(parents=True)
    labels = bytes(range(10)) * 2
    images = b"".join(pixels(label, 28).sum(2, np.uint8).tobytes() for label in labels)
    for part in ("train", "t10k"):
        files = {"images-idx3": struct.pack(">4i", 2051, 20, 28, 28) + images}
        for name, content in (files | {"labels-idx1": struct.pack(">2i", 2049, 20) + labels}).items():
            (root / f"{part}-{name}-ubyte{'.gz' * zipped}").write_bytes(gzip.compress(content) if zipped else content)
    return root


def write_svhn(root):
    root.mkdir(parents=True)
    labels = np.tile(np.arange(1, 11), 2)
    content = {"X": np.stack([pixels(label % 10) for label in labels], axis=3), "y": labels[:, None].astype(np.uint8)}
    for part in ("train", "test"):
        savemat(root / f"{part}_32x32.mat", content)
    return root


def write_cifar(root, binary=False):
    hundred = [name for name in classes_of("cifar+50") + classes_of("cifar+10") if name not in CIFAR10]
    hundred = [*dict.fromkeys(hundred), "in_no_split"]
    batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    archives = [
        ("cifar-10-batches", CIFAR10, batches, "batches.meta", "batches.meta.txt", "label", 1),
        ("cifar-100", hundred, ["train", "test"], "meta", "fine_label_names.txt", "fine_label", 2),
    ]
    for archive, names, files, meta, names_file, key, label_bytes in archives:
        (folder := root / f"{archive}-{'bin' if binary else 'py'}").mkdir(parents=True)
        labels = list(range(len(names))) * 2
        rows = np.stack([pixels(label).transpose(2, 0, 1).ravel() for label in labels])
        if binary:
            (folder / names_file).write_text("\n".join(names) + "\n\n")
            records = np.c_[np.zeros((len(rows), label_bytes - 1)), labels, rows].astype(np.uint8).tobytes()
        else:
            (folder / meta).write_bytes(pickle.dumps({f"{key}_names": names}, 3))
            records = pickle.dumps({"data": rows, f"{key}s": labels}, 3)
        for name in files:
            (folder / (name + ".bin" * binary)).write_bytes(records)
    return root


def write_tiny_imagenet(root):
    lines = []
    for label, name in enumerate(classes_of("tinyimagenet")):
        save(root / "train" / name / "images" / f"{name}_0.JPEG", label, 8)
        save(root / "val" / "images" / f"val_{label}.JPEG", label, 8)
        lines.append(f"val_{label}.JPEG\t{name}\t0\t0\t7\t7\n")
    (root / "val" / "val_annotations.txt").write_text("".join(lines))
    return root


def write_openood(root, benchmark):
    (lists := root / "benchmark_imglist" / benchmark).mkdir(parents=True)
    files = {f"{part}_{benchmark}": [0, 1, 10, 2] * 2 for part in ("train", "val", "test")}
    files |= {f"test_{tier.partition('_')[2]}": [-1] * (2 + place) for place, tier in enumerate(TIERS[benchmark])}
    files |= {f"test_{name}": [10, 2] for name in SHIFTED[benchmark]}
    files["val_tin" if benchmark.startswith("cifar") else "val_openimage_o"] = [-1] * 3
    for name, labels in files.items():
        images = "images_classic" if benchmark.startswith("cifar") or name == "test_textures" else "images_largescale"
        for number, label in enumerate(labels):
            save(root / images / name / f"a {number}.png", label + 1)
        (lists / f"{name}.txt").write_text("".join(f"{name}/a {at}.png {label}\n" for at, label in enumerate(labels)))
    return root


def write_waterbirds(data):
    """Waterbirds, whose images show their class and their background in their brightness, and `placesbg`."""
    root, lines = data / "waterbird_complete95_forest2water2", ["img_id,img_filename,y,split,place,place_filename"]
    for number, (y, split, place) in enumerate(product((0, 1), (2, 0, 1), (0, 1)), 1):
        save(root / f"00{y + 1}.Bird" / f"{number}.png", 10 * y + place)
        lines.append(f"{number},00{y + 1}.Bird/{number}.png,{y},{split},{place},/o/ocean/{number}.jpg")
    (root / "metadata.csv").write_text("\n".join(lines) + "\n")
    for place in ("land", "water"):
        save(data / "placesbg" / place / "0.png", 99)
    return root
