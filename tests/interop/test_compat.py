import pkgutil
import runpy
import sys

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from rcd_mm import compat


def test_numpy_2_under_an_old_torch_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.2.2+cu121"))
    monkeypatch.setattr(np, "__version__", "1.26.4")
    runpy.run_path(compat.__file__)
    monkeypatch.setattr(np, "__version__", "2.0.0")
    with pytest.raises(ImportError, match='pip install "numpy<2"'):
        runpy.run_path(compat.__file__)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.10.0"))
    runpy.run_path(compat.__file__)


def test_python_3_14_gets_back_the_function_that_mmengine_calls(monkeypatch):
    monkeypatch.delattr(pkgutil, "find_loader")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 14, 0))
        runpy.run_path(compat.__file__)
    assert pkgutil.find_loader("mmcv.image").get_filename() == sys.modules["mmcv.image"].__file__
    assert pkgutil.find_loader("mmcv.absent") is None
