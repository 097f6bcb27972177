import os

import pytest
import torch
from hypothesis import settings

from tests.tiny import without_near_duplicates, write_photos

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Tests leave the user's cache alone. Their networks are so small that a second thread or a graph slows them."""
    os.environ.update(RCD_CACHE=str(tmp_path_factory.mktemp("cache")), OMP_NUM_THREADS="1", RCD_ENGINE="torch")
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if item.get_closest_marker("onnx") and torch.__version__ < "2.8":
        pytest.skip("exporting needs torch 2.8")


@pytest.fixture(scope="module")
def only_copies_grouped():
    with without_near_duplicates():
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Shared, so do not change it: three known colours in train/ and test/, and two unknown ones in test/."""
    return write_photos(tmp_path_factory.mktemp("data") / "photos")
