"""The classic protocols and OpenOOD's, from files laid out as their makers lay them out."""

import os
import pickle
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from rcd_mm import datasets
from rcd_mm.datasets.base import samples_of
from rcd_runtime.data.splits import read_split
from rcd_runtime.utils.errors import RCDError
from tests.datasets import classic_files as files

# The known classes, and the unknown ones where those are not simply all others.
COUNTS = {"mnist": (6, 0), "svhn": (6, 0), "cifar10": (6, 0), "cifar+10": (4, 10), "cifar+50": (4, 50)}


def seen(dataset):
    return sorted((each.label_name, each.label, np.asarray(each.open()).tobytes()) for each in samples_of(dataset))


@pytest.mark.parametrize(("protocol", "counts"), [*COUNTS.items(), ("tinyimagenet", (20, 0))])
def test_a_protocol_has_five_different_splits_of_the_published_sizes(protocol, counts):
    splits = [read_split(f"{protocol}_{number}") for number in range(5)]
    assert {(len(each.known), len(each.tier_by_class)) for each in splits} == {counts}
    assert len({(*each.known, *each.tier_by_class) for each in splits}) == 5


@pytest.mark.parametrize("zipped", [False, True])
def test_mnists_files_and_its_class_folders_give_the_same_samples(zipped, tmp_path):
    for part, digit, number in np.ndindex(2, 10, 2):
        (folder := tmp_path / "folders" / ("train", "test")[part] / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(files.pixels(digit, 28).sum(2, np.uint8)).save(folder / f"{number}.png")
    official = files.write_mnist(tmp_path / "official", zipped)
    for part, count in {"train": 12, "test": 20}.items():
        first, second = (
            seen(datasets.OpenSetMNIST(root, part, holdout=0)) for root in (official, tmp_path / "folders")
        )
        assert first == second
        assert len(first) == count


def test_svhns_label_10_is_the_digit_0(tmp_path):
    tested = seen(datasets.OpenSetSVHN(files.write_svhn(tmp_path / "svhn"), "test"))
    assert [(name, image) for name, _, image in tested[::2]] == [(str(n), files.pixels(n).tobytes()) for n in range(10)]


@pytest.mark.parametrize("binary", [False, True])
def test_cifar_keeps_its_pixels_and_cifar_plus_tests_only_its_splits_classes(binary, tmp_path):
    root = files.write_cifar(tmp_path, binary)
    for name, _, image in seen(datasets.OpenSetCIFAR10(root, "test")):
        assert image == files.pixels(files.CIFAR10.index(name)).tobytes()
    split, tested = read_split("cifar+50_3"), seen(datasets.OpenSetCIFARPlus(root, "test", split="cifar+50_3"))
    assert Counter(name for name, _, _ in tested) == dict.fromkeys([*split.known, *split.tier_by_class], 2)
    assert {name for name, label, _ in tested if label >= 0} == {"automobile", "deer", "frog", "truck"}


class Removal:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.remove, (self.path,)


def test_a_cifar_file_that_holds_code_is_refused_and_not_run(tmp_path):
    batch = files.write_cifar(tmp_path) / "cifar-10-batches-py" / "test_batch"
    batch.write_bytes(pickle.dumps(Removal(str(batch))))
    with pytest.raises(RCDError, match="may hold only arrays"):
        datasets.OpenSetCIFAR10(tmp_path)
    assert batch.exists()


def test_a_cut_file_and_a_missing_data_set_are_named(tmp_path):
    with pytest.raises(RCDError, match="SVHN is not in"):
        datasets.OpenSetSVHN(tmp_path)
    images = files.write_mnist(tmp_path / "mnist") / "t10k-images-idx3-ubyte.gz"
    images.write_bytes(images.read_bytes()[:-20])
    with pytest.raises(RCDError, match="MNIST"):
        datasets.OpenSetMNIST(tmp_path / "mnist")


def test_tiny_imagenet_is_tested_on_its_val_images(tmp_path):
    names = files.classes_of("tinyimagenet")
    tested = seen(datasets.OpenSetTinyImageNet(files.write_tiny_imagenet(tmp_path), "test", split="tinyimagenet_2"))
    assert [(name, image[0]) for name, _, image in tested] == [(name, label) for label, name in enumerate(names)]
    assert [name for label, name in sorted((label, name) for name, label, _ in tested if label >= 0)] == list(
        read_split("tinyimagenet_2").known
    )


def test_an_openood_benchmark_has_a_tier_for_each_list_and_its_val_sets_the_threshold(tmp_path):
    root = files.write_openood(tmp_path, "imagenet200")
    tested, held_out = (datasets.OpenOODBenchmark(root, part, benchmark="imagenet200") for part in ("test", "holdout"))
    sizes = dict(known=8, near_ssb_hard=2, near_ninco=3, far_inaturalist=4, far_textures=5, far_openimage_o=6)
    assert tested.describe()["tiers"] == sizes
    assert {(label, image[0]) for _, label, image in seen(tested)} == {(-1, 0), (0, 1), (1, 2), (2, 3), (3, 11)}
    assert all("val_imagenet200" in each.path for each in samples_of(held_out))


def test_the_authors_solarize_add_lifts_every_pixel_and_inverts_the_bright_ones():
    image = np.array([[[0, 72, 73], [127, 200, 255]]], np.uint8)
    assert datasets.AddThenSolarize(55, prob=1)({"img": image})["img"].tolist() == [[[55, 127, 127], [73, 0, 0]]]


@pytest.mark.parametrize("magnitude", [0, 9, 30])
def test_every_operation_of_vazes_augmentation_keeps_the_size(magnitude):
    np.random.seed(0)
    results = [datasets.VazeRandAugment(1, magnitude)({"img": 5 * files.pixels(9)})["img"] for _ in range(100)]
    assert {(each.shape, each.dtype.name) for each in results} == {((32, 32, 3), "uint8")}
    assert len({each.tobytes() for each in results}) > 10
