"""What only a GPU can show. `make test-gpu` runs these."""

import json

import pytest
import torch

import rcd_mm
from rcd_mm.apis.runs import train
from rcd_mm.cli import main
from rcd_mm.evaluation.predictions import read_predictions
from tests.tiny import tiny_config

pytestmark = pytest.mark.gpu

# GPUs convolve in TF32, and not in one fixed order.
TOLERANCE = 2e-2


def scores(folder):
    return read_predictions(folder / "predictions.csv").scores


def test_rcd_trains_resumes_and_tests_with_amp(photos, tmp_path):
    options = {"train_cfg.epochs": 8, "default_hooks.checkpoint.max_keep_ckpts": 0, "env_cfg.cudnn_benchmark": False}
    config, whole = str(tmp_path / "tiny.py"), tmp_path / "whole"
    tiny_config(photos, whole, options=options).dump(config)
    assert main(["train", config, "--amp"]) == 0
    assert json.loads((whole / "metrics.json").read_bytes())["acc"] > 0.9
    assert "loss_scaler" in torch.load(whole / "epoch_9.pth", weights_only=True)["optimizer"]

    resuming = ["train", config, "--resume", str(whole / "epoch_9.pth")]
    for name, words in (("resumed", resuming), ("tested", ["test", config, str(whole / "epoch_10.pth")])):
        assert main([*words, "--amp", "--work-dir", str(tmp_path / name)]) == 0
        assert scores(tmp_path / name) == pytest.approx(scores(whole), abs=TOLERANCE, rel=TOLERANCE)


@pytest.mark.parametrize("score", ["max_logit", "knn"])
def test_a_saved_model_predicts_on_cuda_as_on_a_cpu(score, photos, tmp_path):
    train(tiny_config(photos, tmp_path, options={"train_cfg.epochs": 8, "model.score": score}), quiet=True)
    images = sorted((photos / "test" / "red").iterdir())
    on_cpu, on_gpu = (rcd_mm.load(tmp_path, device=device).predict(images) for device in ("cpu", "cuda"))
    assert [each.closest for each in on_gpu] == [each.closest for each in on_cpu]
    assert [each.score for each in on_gpu] == pytest.approx([each.score for each in on_cpu], abs=TOLERANCE)


def test_cached_features_give_the_scores_of_the_images(photos, tmp_path):
    assert train(tiny_config(photos, tmp_path, frozen=True, options={"train_cfg.epochs": 8}), quiet=True)["acc"] > 0.9
    tested = read_predictions(tmp_path / "predictions.csv")
    answers = rcd_mm.load(tmp_path, device="cuda").predict(photos / name for name in tested.ids)
    assert [answer.score for answer in answers] == pytest.approx(tested.scores, abs=TOLERANCE, rel=TOLERANCE)
