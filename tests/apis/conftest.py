import shutil

import pytest

from tests.apis.commands import QUICK, TINY, rcd
from tests.runtime.data.layouts import write_folders
from tests.tiny import without_lookalikes


@pytest.fixture(scope="package")
def fitted(photos, tmp_path_factory):
    """Shared, so do not change it. It accepts only 70% of known photos, so both answers occur among them."""
    folder = tmp_path_factory.mktemp("fitted")
    recipe = ("--method", "rcd", "--score", "max_logit", "--epochs", 10, "--accept", 0.7)
    with without_lookalikes():
        rcd("fit", photos, "--split", photos / "split.json", "--out", folder, *TINY, *recipe)
    return folder


@pytest.fixture
def own_model(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "own model")


@pytest.fixture(scope="package")
def uncalibrated(tmp_path_factory):
    """A model of two classes, from too few images to hold any out."""
    root = tmp_path_factory.mktemp("uncalibrated")
    rcd("fit", write_folders(root / "photos", {"blue": 3, "red": 3}), "--out", root / "model", *QUICK)
    return root / "model"
