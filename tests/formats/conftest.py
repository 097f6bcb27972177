import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def pinned():
    """What `rcd fit`, `predict` and `evaluate` wrote in format 1. Users have such files, so never make these anew."""
    return Path(__file__).parent / "format_1"


@pytest.fixture
def folder(pinned, tmp_path):
    return shutil.copytree(pinned / "model", tmp_path / "model")


@pytest.fixture
def description(pinned):
    return json.loads((pinned / "model" / "model.json").read_text())
