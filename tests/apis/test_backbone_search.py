"""With no backbone named, `fit` adds a second where that pays. Here the first sees only red, and the second all."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import rcd_mm
from rcd_mm.apis import backbone_search
from rcd_mm.features.predictor import EncodedSample, Predictor
from rcd_mm.features.table import FeatureTable
from rcd_mm.fitting.head import FittedHead
from rcd_mm.fitting.left_out import compare_heads
from rcd_mm.models.backbones.joined import JoinedBackbone
from tests.apis.commands import model_bytes, rcd, refusal
from tests.apis.test_default_fit import write_colours
from tests.apis.test_finetune import UNTRAINED
from tests.models.hub import NAME, serving
from tests.models.tiny_transformers import SIDE, publish
from tests.tiny import without_near_duplicates

SAME_RED = {"blue": (120, 40, 220), "brown": (120, 40, 40), "green": (120, 220, 40)}
OTHER_REDS = {"dark": (25, 120, 120), "light": (230, 120, 120)}
ALIKE = dict.fromkeys("abc", (120, 120, 120))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    publish("siglip", root / "second")
    publish("vit", root / "small")
    processor = {"image_mean": 0.5, "image_std": [0.25, 1e6, 1e6], "size": SIDE}
    (root / "small" / "preprocessor_config.json").write_text(json.dumps(processor))
    return root


@pytest.fixture
def offline(models, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["rcd_mm.apis.fit"], "DEFAULT_BACKBONE", str(models / "small"))
    monkeypatch.setattr(backbone_search, "SECOND_BACKBONE", NAME)
    with serving(models / "second", tmp_path, monkeypatch):
        pass
    with without_near_duplicates():
        yield


@pytest.fixture
def hub(offline, models, tmp_path, monkeypatch):
    with serving(models / "second", tmp_path, monkeypatch) as server:
        yield server


def fitting(root, colours, photos=20):
    return "fit", write_colours(root / "photos", photos, colours), "--out", root / "model"


def backbone_in(root):
    return json.loads((root / "model" / "model.json").read_text())["record"]["backbone"]


@pytest.mark.parametrize("photos", [3, 20])
def test_the_pair_is_announced_tried_and_kept_where_it_helps(photos, hub, models, tmp_path):
    command = fitting(tmp_path, SAME_RED, photos)
    said = rcd(*command).said
    assert f"{NAME} is tried beside it, which takes a download of up to 35 MB and about 1 minute" in said
    assert "to 100.0%" in said
    assert "So the model has both" in said
    assert backbone_in(tmp_path) == f"small + {NAME}"
    pinned = rcd_mm.fit(command[1], tmp_path / "pinned", backbone=f"{models / 'small'}+{NAME}")
    assert model_bytes(pinned.folder)[1] == model_bytes(tmp_path / "model")[1]
    assert "already holds the finished model" in rcd(*command, "--resume").said
    assert "differs from this fit" in refusal(*command, "--resume", "--backbone", models / "small")


def test_a_network_must_beat_the_pair_that_a_plain_fit_would_save(hub, tmp_path):
    command = fitting(tmp_path, SAME_RED)
    rcd(*command[:-1], tmp_path / "plain")
    said = rcd(*command, "--finetune", *UNTRAINED).said
    assert f"on the frozen small + {NAME} for 100.0%" in said
    assert model_bytes(tmp_path / "model")[1] == model_bytes(tmp_path / "plain")[1]
    assert "already holds the finished model" in rcd(*command, "--resume", "--finetune", *UNTRAINED).said


def test_one_class_gets_the_pair_if_it_accepts_its_photos_of_no_class(hub, tmp_path):
    said = rcd(*fitting(tmp_path, {"good": SAME_RED["blue"], "unknown": SAME_RED["brown"]})).said
    assert "as a second backbone, the OSCR" in said
    assert backbone_in(tmp_path) == f"small + {NAME}"


def test_a_pair_that_gains_nothing_is_dropped(hub, tmp_path):
    command = fitting(tmp_path, ALIKE)
    assert "no clear gain" in rcd(*command).said
    assert backbone_in(tmp_path) == "small"
    assert "already holds the finished model" in rcd(*command, "--resume").said


def test_nothing_is_fetched_for_a_model_that_only_lacks_photos_or_a_pinned_backbone(hub, models, tmp_path):
    said = rcd(*fitting(tmp_path / "few", OTHER_REDS, 6)).said
    assert "This model is fair" in said
    command = *fitting(tmp_path, SAME_RED), "--overwrite"
    for option in (("--backbone", models / "small"), ("--weights", "none")):
        said += rcd(*command, *option).said
    assert NAME not in said
    assert not hub.sent


def test_without_a_network_the_small_model_says_what_was_not_tried(offline, tmp_path):
    assert f"Could not reach {NAME}" in rcd(*fitting(tmp_path, SAME_RED)).said
    assert backbone_in(tmp_path) == "small"
    assert NAME in (tmp_path / "model" / "assessment.txt").read_text()


def test_a_search_that_was_stopped_goes_on_over_an_older_model(hub, models, tmp_path, monkeypatch):
    command = fitting(tmp_path, SAME_RED)
    rcd(*command, "--backbone", models / "small")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(backbone_search, "compare_heads", interrupt)
        with pytest.raises(KeyboardInterrupt):
            rcd_mm.fit(command[1], tmp_path / "model", overwrite=True)
    assert backbone_in(tmp_path) == "small"
    rcd(*command, "--resume")
    assert backbone_in(tmp_path) == f"small + {NAME}"


def samples_of(vectors, labels):
    rows = enumerate(zip(torch.tensor(vectors).float(), labels.tolist(), strict=True))
    return [EncodedSample("", "", label, "", vector=each, stored_key=row, group_key=-1) for row, (each, label) in rows]


def predictor_of(backbone, classes=()):
    return Predictor(SimpleNamespace(backbone=backbone, head=None, classes=classes, eval=lambda: None))


def test_photos_of_no_class_alone_compare_the_heads_of_one_class():
    rng, labels = np.random.default_rng(0), np.repeat([0, -1], 30)
    vectors = [4 + rng.normal(size=(60, 8)) + np.outer(labels, [shift] + [0] * 7) for shift in (0, 4)]
    with without_near_duplicates():
        heads = [FittedHead(predictor_of(None, ["good"]), samples_of(each, labels)) for each in vectors]
    figures = compare_heads(*heads)
    scores = [
        torch.cat([each.held_out_scores, each.unknown_scores]) for each in map(FittedHead.calibration_scores, heads)
    ]
    assert figures.oscr == pytest.approx([roc_auc_score(labels == 0, each) for each in scores], abs=1e-6)
    assert figures.is_clear_gain


def test_near_duplicates_that_only_one_member_sees_are_grouped():
    rng, backbone = np.random.default_rng(0), JoinedBackbone.__new__(JoinedBackbone)
    vars(backbone).update(members=[], columns=[slice(0, 16), slice(16, 32)])
    labels = np.zeros(20, int)
    vectors = np.hstack([rng.normal(size=(10, 16)).repeat(2, axis=0), 2 * rng.normal(size=(20, 16))])
    predictor, samples = predictor_of(backbone, ["a"]), samples_of(vectors, labels)
    for table in (FittedHead(predictor, samples).table, FeatureTable.of(predictor, samples)):
        assert table.groups.tolist() == np.arange(10).repeat(2).tolist()
    assert len(FeatureTable.of(predictor_of(None), samples).groups.unique()) > 10
