"""The options that make training quicker or smaller leave its result alone."""

import pytest
import torch
from torch._dynamo import register_backend

import rcd_mm
from rcd_mm.apis.runs import train
from rcd_mm.engine.asynchronous import UnreadLosses
from rcd_mm.engine.staged_loop import StagedTrainLoop
from rcd_mm.evaluation.predictions import read_predictions
from rcd_mm.models.backbones.timm_encoder import TimmEncoder
from tests.models.parts import randn, watch_training
from tests.tiny import tiny_config

SWIN = {"model_name": "swin_tiny_patch4_window7_224", "embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2)}
STAGED = {"train_cfg.warmup_epochs": 1, "train_cfg.epochs": 3, "train_dataloader.batch_size": 48}
TWO_BLOCKS = STAGED | {"model.backbone.layers": (2, 0, 0, 0), "model.backbone.channels": (32,) * 4}  # compiles sooner


def scores(folder):
    return read_predictions(folder / "predictions.csv").scores


@pytest.fixture(scope="module")
def usual(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    train(tiny_config(photos, folder, options=TWO_BLOCKS), quiet=True)
    return scores(folder)


def test_a_fused_optimiser_trains_the_same_network(usual, photos, tmp_path, monkeypatch):
    cfg = tiny_config(photos, tmp_path, options=TWO_BLOCKS | {"optim_wrapper.optimizer.fused": True})
    loop, _ = watch_training(cfg, monkeypatch)
    assert loop.runner.optim_wrapper.optimizer.defaults["fused"]
    assert scores(tmp_path) == pytest.approx(usual, abs=1e-3)


@pytest.mark.slow
def test_compiling_lasts_through_every_stage_and_trains_the_same_network(usual, photos, tmp_path, monkeypatch):
    convolving, stages, run_iter = set(), [], StagedTrainLoop.run_iter

    def note_stage(loop, *args):
        stages.append(loop.stage.name)
        run_iter(loop, *args)

    def noting_backend(graph, _):
        has_backbone = "conv2d" in graph.code

        def run(*inputs):
            convolving.update(stages[-1:] if has_backbone else [])
            return graph(*inputs)

        return run

    register_backend(noting_backend, name="noting")
    monkeypatch.setattr(StagedTrainLoop, "run_iter", note_stage)
    train(tiny_config(photos, tmp_path, options=TWO_BLOCKS | {"compile": {"backend": "noting"}}), quiet=True)
    assert convolving == set(stages)
    assert len(convolving) == 5
    assert scores(tmp_path) == pytest.approx(usual, abs=1e-3)


def features_gradient_and_saved_numbers(**options):
    torch.manual_seed(0)
    encoder, saved = TimmEncoder(**SWIN, pretrained=False, img_size=56, drop_path_rate=0, **options), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda each: each):
        features = encoder(randn(2, 3, 56, 56))
    (features * randn(*features.shape)).sum().backward()
    return features.detach(), next(encoder.parameters()).grad, sum(saved)


def test_gradient_checkpointing_keeps_less_and_gives_the_same_gradient():
    *usual, usual_saved = features_gradient_and_saved_numbers()
    *found, saved = features_gradient_and_saved_numbers(with_cp=True)
    torch.testing.assert_close(found, usual)
    assert saved < usual_saved / 2


def test_fused_attention_is_used_in_swin_and_gives_the_same_gradient(monkeypatch):
    calls, fused = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k)
    )
    usual = features_gradient_and_saved_numbers()[:2]
    assert not calls
    torch.testing.assert_close(
        features_gradient_and_saved_numbers(fused_attention=True)[:2], usual, atol=1e-4, rtol=1e-4
    )
    assert len(calls) == 3


def test_a_model_trained_with_them_loads_and_answers_as_it_was_tested(photos, tmp_path):
    backbone = {
        f"model.backbone.{key}": value for key, value in (SWIN | {"fused_attention": True, "with_cp": True}).items()
    }
    train(tiny_config(photos, tmp_path, options=STAGED | backbone), quiet=True)
    answers = rcd_mm.load(tmp_path).predict(
        photos / name for name in read_predictions(tmp_path / "predictions.csv").ids
    )
    assert [answer.score for answer in answers] == pytest.approx(scores(tmp_path), abs=1e-4)


def test_unread_losses_come_back_step_by_step_and_once():
    unread = UnreadLosses()
    unread.add({"loss": torch.tensor(1.0), "grad_norm": torch.tensor([2.0])})
    unread.add({"loss": torch.tensor(3.0, requires_grad=True)})
    assert unread.read() == [{"loss": 1.0, "grad_norm": 2.0}, {"loss": 3.0}]
    unread.add({"loss": torch.tensor(4.0)})
    assert unread.read() == [{"loss": 4.0}]
