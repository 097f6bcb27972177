"""What only matters on a GPU, as far as a CPU can show it."""

import re
from copy import deepcopy
from unittest import mock

import mmengine.runner.runner
import pytest
import torch

from rcd_mm.apis import runs
from rcd_mm.cli import main
from rcd_mm.engine.hooks.visualization import OpenSetVisualizationHook
from rcd_mm.models.backbones.pooling import encode
from rcd_mm.models.backbones.timm_encoder import TimmEncoder
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.precision import true_float32
from rcd_runtime.utils.errors import RCDError
from tests.tiny import tiny_config

FULL = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet"])
def test_sync_bn_changes_no_answer_and_no_mode_however_often_it_is_applied(name):
    network, images = TimmEncoder(name, pretrained=False).eval(), torch.randn(2, 3, 32, 32)
    synced = deepcopy(network)
    for _ in range(2):
        synced = mmengine.runner.runner.convert_sync_batchnorm(synced, "torch")
        assert not any(isinstance(module, torch.nn.BatchNorm2d) or module.training for module in synced.modules())
        assert torch.equal(encode(synced, images, False)[0], encode(network, images, False)[0])
        assert synced.state_dict().keys() == network.state_dict().keys()


def uses_tf32():
    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32


@pytest.mark.parametrize("training", [False, True])
def test_only_a_backbone_that_trains_convolves_in_tf32(training):
    backbone = mock.Mock(training=training, side_effect=lambda _: torch.tensor([[uses_tf32()]]))
    on_a_gpu = mock.Mock(device=torch.device("cuda"), is_cpu=False)
    assert encode(backbone, on_a_gpu, with_map=False)[0].item() == training
    assert uses_tf32()


def test_tf32_stays_off_until_the_last_thread_is_done():
    first, second = (true_float32(torch.device("cuda")) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not uses_tf32()
    assert uses_tf32()


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ("pytorch", {"RANK": "6", "LOCAL_RANK": "2"}),
        ("slurm", {"SLURM_PROCID": "6", "SLURM_NTASKS": "8", "SLURM_NODELIST": "a", "LOCAL_RANK": "0"}),
    ],
)
def test_a_rank_chooses_its_gpu_before_it_touches_one(launcher, variables, photos, tmp_path):
    cfg, events = tiny_config(photos, tmp_path, options={"launcher": launcher}), mock.Mock()
    events.touch.side_effect = RCDError("Far enough.")
    with (
        mock.patch.dict("os.environ", variables),
        mock.patch.multiple(torch.cuda, device_count=lambda: 4, set_device=events.choose),
        mock.patch.object(runs, "usable_device", events.touch),
        pytest.raises(RCDError, match="Far enough"),
    ):
        runs.train(cfg)
    assert events.mock_calls == [mock.call.choose(2), mock.call.touch(None)]


def test_training_that_runs_out_of_memory_names_settings_for_the_same_steps(photos, tmp_path):
    options = {"train_dataloader.batch_size": 6, "optim_wrapper.accumulative_counts": 4}
    advice = "train_dataloader.batch_size=3 optim_wrapper.accumulative_counts=8, or model.backbone.with_cp=True."
    with (
        mock.patch.object(OpenSetClassifier, "loss", side_effect=FULL),
        pytest.raises(RCDError, match=re.escape(advice)),
    ):
        runs.train(tiny_config(photos, tmp_path, "plain", options=options), quiet=True)


@pytest.mark.parametrize(("loop", "hook"), [("val", "after_val_iter"), ("test", "after_test_iter")])
def test_a_validation_or_test_that_runs_out_of_memory_names_its_own_batch(loop, hook, photos, tmp_path):
    with (
        mock.patch.object(OpenSetVisualizationHook, hook, side_effect=FULL),
        pytest.raises(RCDError, match=rf"out of memory\. Lower {loop}_dataloader\.batch_size"),
    ):
        runs.train(tiny_config(photos, tmp_path, "plain", options={"train_cfg.epochs": 1}), quiet=True)


def test_a_command_that_runs_out_of_memory_names_its_own_options_in_one_line(photos, tmp_path, capsys):
    runs.train(tiny_config(photos, tmp_path / "model", "plain", options={"train_cfg.epochs": 1}), quiet=True)
    fit = ["fit", photos, "--out", tmp_path / "fit", "--backbone", "test_resnet", "--weights", "none"]
    predict = ["predict", tmp_path / "model", photos / "test"]
    for words, has, lacks in [(fit, "--image-size", "--batch-size"), (predict, "--batch-size", "--image-size")]:
        with mock.patch.object(OpenSetClassifier, "encode", side_effect=FULL):
            assert main(list(map(str, words))) == 2
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.startswith("Error: The GPU ran out of memory.")
        assert (has in last, lacks in last) == (True, False)
