from contextlib import ExitStack

import httpx
import numpy as np
import pytest

import rcd_mm
from tests.apis.commands import TINY, rcd
from tests.browsers import browser, firefox, visit  # noqa: F401
from tests.reviewing.scene import ARABIC, KNOWN, MARKUP, MISLABELLED, NEW, NEW_PHOTOS, ODD_FILE, finish_reading
from tests.tiny import photo, without_near_duplicates, write_class


@pytest.fixture(scope="package")
def scene(tmp_path_factory):
    """Shared, so do not change it: `train/` with one wrong label, its `model/`, and an `inbox/` with two more kinds."""
    root, rng = tmp_path_factory.mktemp("scene").resolve(), np.random.default_rng(0)
    for number, (name, colour) in enumerate(KNOWN.items()):
        write_class(root / "train" / name, colour, 25, rng)
        write_class(root / "inbox" / f"known{number}", colour, 6, rng)
    for name, colour in NEW.items():
        write_class(root / "inbox" / name, colour, NEW_PHOTOS, rng)
    photo(KNOWN[MARKUP], rng).save(root / "train" / ARABIC / MISLABELLED)
    photo(KNOWN[MARKUP], rng).save(root / "inbox" / ODD_FILE)
    with without_near_duplicates():
        rcd("fit", root / "train", "--out", root / "model", "--accept", 0.9, *TINY)
    return root


@pytest.fixture(scope="package")
def model(scene):
    return rcd_mm.load(scene / "model")


@pytest.fixture
def start(scene, model, tmp_path):
    """Starts a review that writes into `tmp_path`, and returns it with a client once it has read its photos."""
    with ExitStack() as started:

        def start(model=model, photos=scene / "inbox", **options):
            usual = {"train": scene / "train", "decisions": tmp_path / "decisions.csv", "out": tmp_path / "new"}
            review = rcd_mm.review(model, photos, open_browser=False, wait=False, **usual | options)
            started.enter_context(review)
            client = started.enter_context(httpx.Client(base_url=review.url, trust_env=False, verify=False, timeout=60))
            finish_reading(client)
            return review, client

        yield start
