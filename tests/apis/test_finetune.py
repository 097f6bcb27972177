"""What the frozen kernel head tells a fit that trains a network: whether to flip, and which model to keep."""

from unittest import mock

import numpy as np
import pytest
from PIL import Image

import rcd_mm
from rcd_mm.apis.configs import flips, load_config
from tests.apis.commands import QUICK, TINY, model_bytes, rcd, refusal
from tests.store.test_ownership import interrupted
from tests.tiny import KNOWN, photo, without_near_duplicates

NO_WORKERS = ("--cfg-options", "train_dataloader.num_workers=0", "default_hooks.checkpoint.min_seconds=0")
UNTRAINED = ("--epochs", 1, *NO_WORKERS, "optim_wrapper.optimizer.lr=0")


@pytest.fixture(autouse=True)
def _only_copies_are_grouped():
    with without_near_duplicates():
        yield


@pytest.fixture(scope="module")
def hands(tmp_path_factory):
    """Two classes that are each other's mirror image, and one that is its own."""
    root, rng = tmp_path_factory.mktemp("hands"), np.random.default_rng(0)
    halves = {"left": ("red", "blue"), "right": ("blue", "red"), "both": ("green", "green")}
    for name, colours in halves.items():
        (root / name).mkdir()
        for number in range(20):
            pixels = np.hstack([photo(KNOWN[colour], rng, (20, 40)) for colour in colours])
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def method_of(folder):
    return rcd_mm.load(folder).description.record["method"]["name"]


def test_a_network_that_is_no_better_gives_way_to_the_default_model(colours, tmp_path):
    words = ["fit", colours / "old", "--out", tmp_path / "model", *TINY, "--finetune", *UNTRAINED]
    said = rcd(*words).said
    assert "On the same 12 held-out photos" in said
    assert "frozen backbone for 100.0%. So the kernel head was kept" in said
    rcd("fit", colours / "old", "--out", tmp_path / "default", *TINY)
    assert model_bytes(tmp_path / "model")[1] == model_bytes(tmp_path / "default")[1]
    assert "already holds the finished model" in rcd(*words, "--resume").said
    assert "differs from this fit" in refusal(*words, "--resume", "--epochs", 2)
    assert "differs from this fit" in refusal(*words, "--resume", "--out", tmp_path / "default")


def test_a_better_network_is_kept_and_its_guarantee_is_approximate_until_new_photos(colours, photos, tmp_path):
    words = ["fit", colours / "old", "--out", tmp_path, *TINY, "--finetune", "--epochs", 4, *NO_WORKERS]
    with mock.patch("rcd_mm.apis.fit.frozen_accuracy", return_value=0.25):
        said = rcd(*words).said
    assert "for 25.0%. So the network was kept." in said
    assert "that is approximate" in said
    assert "exact guarantee" not in said
    assert (method_of(tmp_path), rcd_mm.load(tmp_path).classifier.decision.score.name) == ("plain", "kernel")
    assert load_config(tmp_path / "fit_config.py").model.head.loss.smoothing == 0.2
    assert "already holds the finished model" in rcd(*words, "--resume").said
    assert "an exact guarantee" in rcd("calibrate", tmp_path, photos / "test").said


def test_a_share_to_reject_sets_the_threshold_of_the_kept_network(colours, tmp_path):
    options = ("--finetune", "--background", colours / "new", "--reject", 0.9, "--epochs", 2, *NO_WORKERS)
    with mock.patch("rcd_mm.apis.fit.frozen_accuracy", return_value=0):
        rcd("fit", colours / "old", "--out", tmp_path, *TINY, *options)
    assert method_of(tmp_path) == "plain"
    assert np.mean([not each.known for each in rcd_mm.load(tmp_path).predict(colours / "new")]) >= 0.9


def test_a_named_method_is_kept_and_told_that_the_frozen_head_is_better(colours, tmp_path):
    said = rcd("fit", colours / "old", "--out", tmp_path, *QUICK, "--finetune", *UNTRAINED).said
    assert "frozen backbone for 100.0%. `rcd fit` without --method gives that head." in said
    assert "an exact guarantee" in said
    assert method_of(tmp_path) == "plain"


def test_classes_that_mirror_each_other_are_not_flipped(hands, tmp_path):
    words = ["fit", hands, "--out", tmp_path, *QUICK, "--finetune", *NO_WORKERS]
    said = rcd(*words).said
    assert "Training does not flip the photos, since" in said
    assert "of 'left' look like 'right'" in said or "of 'right' look like 'left'" in said
    assert not flips(load_config(tmp_path / "fit_config.py"))


@pytest.mark.parametrize("reason", [None, "they change"])
def test_a_fit_that_an_option_began_as_rcd_goes_on_as_it_began(reason, hands, tmp_path):
    words = ["fit", hands, "--out", tmp_path, *TINY, "--finetune", "--epochs", 2, *NO_WORKERS]
    with mock.patch("rcd_mm.apis.network_fit.why_not_flip", return_value=reason):
        interrupted(*words, "--method", "rcd", after_steps=12)
    assert list(tmp_path.rglob("*.pth"))
    rcd(*words, "--resume")
    assert method_of(tmp_path) == "rcd"
    assert flips(load_config(tmp_path / "fit_config.py")) == (reason is None)
