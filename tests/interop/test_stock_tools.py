"""Our parts under MMPretrain's scripts, beside its classifier, and from another library's scope."""

import csv
import json
import runpy
import sys
from pathlib import Path

import mmengine.registry
import mmpretrain
import pytest
import torch
from mmengine.config import Config
from mmengine.fileio import load
from mmengine.registry import DefaultScope, Registry
from mmpretrain.apis import ImageClassificationInferencer
from sklearn.metrics import f1_score, roc_auc_score

import rcd_mm
from rcd_mm.apis import runs
from rcd_mm.apis.configs import CONFIGS
from rcd_mm.store.checkpoints import TRUST_VARIABLE
from tests.interop.stock import BACKBONES, PIPELINE, assert_model_repeats_its_test, shipped_weights
from tests.tiny import BACKBONE, KNOWN, tiny_config

TOOLS = Path(mmpretrain.__file__).parent / ".mim" / "tools"
# Registries of its own, as MMDetection has.
OTHER_LIBRARY = [
    Registry(root.name, parent=root, scope="other_mm", locations=[__name__])
    for root in (mmengine.registry.MODELS, mmengine.registry.TRANSFORMS, mmengine.registry.METRICS)
]


@pytest.fixture
def stock_tool(monkeypatch):
    def run(script, *arguments):
        monkeypatch.setenv("LOCAL_RANK", "0")
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(TOOLS / script), run_name="__main__")

    return run


def test_a_shipped_config_under_the_stock_scripts(stock_tool, photos, tmp_path):
    config = tmp_path / "config.py"
    loader = f"dict(num_workers=0, dataset=dict(data_root={str(photos)!r}))"
    config.write_text(
        f"_base_ = [{str(CONFIGS / 'rcd' / 'resnet18_folders.py')!r}]\n"
        f"model = dict(backbone=dict(model_name={BACKBONE!r}, pretrained=False), head=dict(num_classes=3))\n"
        "model['data_preprocessor'] = dict(mean=[127.5] * 3, std=[127.5] * 3)\n"
        "train_cfg = dict(epochs=2, precision='fp32')\n"
        + "".join(f"{part}_dataloader = {loader}\n" for part in ("train", "val", "test"))
    )
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    stock_tool("train.py", config, "--work-dir", stock, "--no-pin-memory")
    cfg = Config.fromfile(config, format_python_code=False)
    cfg.work_dir = str(ours)
    metrics = runs.train(cfg, quiet=True)
    torch.testing.assert_close(shipped_weights(stock), shipped_weights(ours), atol=0, rtol=0)

    (stock / "model.safetensors").unlink()
    (stock / "epoch_4.pth").unlink()
    stock_tool("train.py", config, "--work-dir", stock, "--no-pin-memory", "--resume", stock / "epoch_3.pth")
    torch.testing.assert_close(shipped_weights(stock), shipped_weights(ours), atol=0, rtol=0)

    out, drawn = tmp_path / "metrics.json", tmp_path / "drawn"
    flags = ["--work-dir", stock, "--no-pin-memory", "--out", out, "--out-item", "metrics"]
    stock_tool("test.py", config, stock / "epoch_4.pth", *flags, "--show-dir", drawn, "--interval", 20)
    logged = {key.removeprefix("osr/"): value for key, value in load(out).items() if key.startswith("osr/")}
    assert logged == pytest.approx(metrics)
    assert json.loads((stock / "metrics.json").read_text()) == pytest.approx(metrics)
    assert len(list(drawn.glob("*.png"))) == 2
    assert_model_repeats_its_test(rcd_mm.load(stock), stock, photos)


@pytest.mark.parametrize("frozen", [False, True], ids=["images", "cached features"])
def test_drawings_name_unknown_photos_and_rejections(frozen, photos, tmp_path, captions):
    cfg = tiny_config(photos, tmp_path, "plain", frozen, options={"custom_hooks.0.accept": 0.5})
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.default_hooks.visualization.update(enable=True, interval=4, out_dir=str(tmp_path / "drawn"), draw_score=False)
    runs.train(cfg, quiet=True)
    with open(tmp_path / "predictions.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))[::4]
    answers = [each.prediction for each in rcd_mm.load(tmp_path).predict(photos / row["id"] for row in rows)]
    named = {name: f"{label} ({name})" for label, name in enumerate(KNOWN)}
    assert None in answers
    assert any(answers)
    assert captions == [
        f"Ground truth: {named.get(row['label'], '-1 (unknown)')}\nPrediction: {named.get(answer, '-1 (unknown)')}"
        for row, answer in zip(rows, answers, strict=True)
    ]
    assert len(list((tmp_path / "drawn").iterdir())) == len(rows)


def test_our_metrics_on_a_stock_classifier(stock_run, stock_tool, photos, tmp_path, monkeypatch):
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    config, checkpoint = stock_run
    cfg = Config.fromfile(config, format_python_code=False)
    dataset = dict(type="OpenSetFolders", data_root=str(photos), part="test", split=str(photos / "split.json"))
    dataset.update(classes=list(KNOWN), pipeline=[*PIPELINE[:-1], dict(type="PackOpenSetInputs")])
    cfg.test_dataloader = dict(batch_size=8, dataset=dataset, sampler=dict(type="DefaultSampler", shuffle=False))

    paths = sorted(photos.glob("test/*/*.png"))
    results = ImageClassificationInferencer(cfg.copy(), str(checkpoint))(list(map(str, paths)), batch_size=35)
    scores = [result["pred_score"] for result in results]
    truth = [path.parent.name if path.parent.name in KNOWN else "unknown" for path in paths]
    threshold = sum(sorted(scores)[19:21]) / 2
    answers = [result["pred_class"] if result["pred_score"] >= threshold else "unknown" for result in results]

    cfg.test_cfg, cfg.experiment_name = {}, tmp_path.name
    cfg.test_evaluator = [dict(type="OSRMetric"), dict(type="OSCRMetric"), dict(type="OpenSetMacroF1")]
    cfg.test_evaluator[2].threshold = threshold
    cfg.dump(tmp_path / "config.py")
    flags = ["--work-dir", tmp_path, "--no-pin-memory", "--out", tmp_path / "out.json", "--out-item", "metrics"]
    stock_tool("test.py", tmp_path / "config.py", checkpoint, *flags)

    metrics = load(tmp_path / "out.json")
    assert metrics["osr/acc"] == 1
    for tier, left_out in (("all", None), ("easy", "purple"), ("hard", "grey")):
        rows = [row for row, path in enumerate(paths) if path.parent.name != left_out]
        auroc = roc_auc_score([truth[row] != "unknown" for row in rows], [scores[row] for row in rows])
        assert metrics[f"osr/auroc/{tier}"] == pytest.approx(auroc)
        assert metrics[f"osr/oscr/{tier}"] == pytest.approx(auroc)  # as no known photo is misnamed
    assert metrics["osr/macro_f1/all"] == pytest.approx(f1_score(truth, answers, average="macro"))


@pytest.mark.parametrize("name", ["resnet", "swin", "vit", "convnext"])
def test_a_model_builds_the_same_from_another_scope(name, photos, tmp_path):
    cfg = tiny_config(photos, tmp_path, options={"model.head.num_classes": 3}).to_dict()["model"]
    cfg |= {"backbone": BACKBONES[name]}
    images, logits = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)), []
    for scope, config in (("mmpretrain", cfg), ("other_mm", {**cfg, "_scope_": "mmpretrain"})):
        torch.manual_seed(0)
        with DefaultScope.overwrite_default_scope(scope):
            logits.append(mmengine.registry.MODELS.build(config).eval()(images))
    assert torch.equal(*logits)


def test_a_saved_model_serves_inside_another_scope_and_leaves_it_alone(model, photos):
    paths = sorted(map(str, photos.glob("test/*/0.png")))
    with DefaultScope.overwrite_default_scope("other_mm"):
        answers = rcd_mm.load(model.folder).predict(paths)
        results = rcd_mm.OpenSetInferencer(model.folder)(paths)
        assert DefaultScope.get_current_instance().scope_name == "other_mm"
    assert answers == model.predict(paths)
    assert [result["known_score"] for result in results] == pytest.approx([a.score for a in answers], abs=1e-4)


def prefixed(config):
    """`mmpretrain.` before every type but the loaders' functions, which belong to MMEngine's own registry."""
    if isinstance(config, dict):
        inner = {key: value if key.endswith("_fn") else prefixed(value) for key, value in config.items()}
        return inner | ({"type": f"mmpretrain.{config['type']}"} if "type" in config else {})
    return [prefixed(item) for item in config] if isinstance(config, list) else config


def test_a_whole_run_under_another_scope(photos, tmp_path):
    metrics = runs.train(tiny_config(photos, tmp_path / "home"), quiet=True)
    settings = prefixed(tiny_config(photos, tmp_path / "away").to_dict()) | {"default_scope": "other_mm"}
    with DefaultScope.overwrite_default_scope("other_mm"):
        assert runs.train(Config(settings, format_python_code=False), quiet=True) == metrics
    assert_model_repeats_its_test(rcd_mm.load(tmp_path / "away"), tmp_path / "away", photos)
