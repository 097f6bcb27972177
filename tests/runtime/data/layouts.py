"""Tiny generated data sets, in the official layouts and with the real class names.

Each writer makes `images_per_class` training and as many test images of every class, and returns `root`.
"""

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

from rcd_runtime.data.splits import read_split

CARS_LAYOUTS = ("devkit", "torchvision", "single file", "class folders")


def write_image(path, size=(24, 16)):
    """Noise that differs from that of any other path, in the format that the extension names."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32(bytes(path)))
    Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)).save(path)
    return path


def write_png_header(path, side):
    """A small file that claims to be a square of this side, and would fail if it were decoded."""
    png = write_image(path).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    return path


def write_folders(root, counts):
    """`counts` gives the number of images for each folder, as in {"train/cat": 3}."""
    for folder, count in counts.items():
        for index in range(count):
            write_image(root / folder / f"{index}.png")
    return root


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_aircraft(root, images_per_class=2):
    data = Path(root) / "data"
    variants = sorted(read_split("aircraft"))
    for first_id, part in ((0, "trainval"), (1_000_000, "test")):
        images = {f"{first_id + index:07d}": variant for index, variant in enumerate(variants * images_per_class)}
        write_lines(data / f"images_variant_{part}.txt", (f"{image} {name}" for image, name in images.items()))
        for image in images:
            write_image(data / "images" / f"{image}.jpg", size=(48, 52))
    write_lines(data / "variants.txt", variants)
    return root


def write_cub(root, images_per_class=2):
    folder = Path(root)
    names = sorted(read_split("cub"))
    images = [
        (f"{name}/{name[4:]}_{index:04d}.jpg", number, index % 2)
        for number, name in enumerate(names, start=1)
        for index in range(2 * images_per_class)
    ]
    for column, file in enumerate(("images.txt", "image_class_labels.txt", "train_test_split.txt")):
        write_lines(folder / file, (f"{number} {image[column]}" for number, image in enumerate(images, start=1)))
    write_lines(folder / "classes.txt", (f"{number} {name}" for number, name in enumerate(names, start=1)))
    for path, _, _ in images:
        write_image(folder / "images" / path)
    return root


def write_cars(root, images_per_class=2, layout="devkit"):
    folder = Path(root)
    names = list(read_split("cars_first98"))
    numbers = list(range(1, len(names) + 1)) * images_per_class
    # As in the real files, one file name means different classes in the two parts.
    numbers_by_part = {"train": numbers, "test": numbers[::-1]}

    if layout == "class folders":
        for part, part_numbers in numbers_by_part.items():
            for index, number in enumerate(part_numbers, start=1):
                name = names[number - 1].replace("/", "-")
                write_image(folder / "car_data" / "car_data" / part / name / f"{index:05d}.jpg")
    elif layout == "single file":
        images = [(number, part == "test") for part in numbers_by_part for number in numbers_by_part[part]]
        rows = [(f"car_ims/{index:06d}.jpg", *image) for index, image in enumerate(images, start=1)]
        for path, _, _ in rows:
            write_image(folder / path)
        annotations = np.array(rows, dtype=[("relative_im_path", "O"), ("class", "u1"), ("test", "u1")])
        savemat(folder / "cars_annos.mat", {"annotations": annotations})
    else:
        folder = {"devkit": folder, "torchvision": folder / "stanford_cars"}[layout]
        devkit = folder / "devkit"
        devkit.mkdir(parents=True)
        savemat(devkit / "cars_meta.mat", {"class_names": np.array(names, dtype=object)})
        test_labels = (devkit if layout == "devkit" else folder) / "cars_test_annos_withlabels.mat"
        for part, file in (("train", devkit / "cars_train_annos.mat"), ("test", test_labels)):
            rows = [(number, f"{index:05d}.jpg") for index, number in enumerate(numbers_by_part[part], start=1)]
            savemat(file, {"annotations": np.array(rows, dtype=[("class", "u1"), ("fname", "O")])})
            for _, image in rows:
                write_image(folder / f"cars_{part}" / image)
    return root


def column(dataset, key):
    return [dataset.get_data_info(index)[key] for index in range(len(dataset))]


def by_id(dataset, key):
    return dict(zip(column(dataset, "sample_id"), column(dataset, key), strict=True))
