"""A model on two backbones is made of what each gives alone, and every command takes it like any other."""

import json
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist

import rcd_mm
import rcd_runtime
from rcd_mm.features import encoder
from rcd_mm.features.folding import lean_transformer
from rcd_mm.models.backbones.choice import choose_backbone
from rcd_mm.models.backbones.joined import member_columns, member_networks
from tests.apis.commands import rcd, refusal
from tests.apis.conftest import NEW, OLD, PHOTOS_A_CLASS
from tests.models.parts import build
from tests.models.tiny_transformers import publish
from tests.reviewing.scene import photo_numbers
from tests.runtime.server.test_server import running
from tests.tiny import BACKBONE, SIDE, without_near_duplicates

pytestmark = pytest.mark.usefixtures("only_copies_grouped")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """They differ in their kind, their normalisation and their size."""
    root = tmp_path_factory.mktemp("pair")
    publish("siglip", root / "tower")
    publish("resnet", root / "net")
    (root / "net" / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": 0.5, "image_std": 0.3, "size": 24})
    )
    return [str(root / "tower"), str(root / "net")]


@pytest.fixture(scope="module")
def model(pair, colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")
    with without_near_duplicates():
        printed = rcd("fit", "--backbone", "+".join(pair), colours / "old", "--out", folder).out
    assert "Kernel head on tower + net" in printed
    return rcd_mm.load(folder)


@pytest.fixture(scope="module")
def files(colours):
    return sorted((colours / "all").glob("*/1*.png"))


def test_each_member_gives_its_own_vector_and_adds_the_same_distance(model, pair, colours, tmp_path):
    joined, columns = model.embed(colours / "old"), member_columns(model.classifier.backbone)
    assert columns == [slice(0, 12), slice(12, 28)]
    assert np.linalg.norm(joined, axis=1) == pytest.approx(1, abs=1e-5)
    assert np.mean(pdist(joined[:, :12]) ** 2) == pytest.approx(np.mean(pdist(joined[:, 12:]) ** 2), rel=1e-3)
    # The smaller member's pixels are resized twice, and so are not quite those that it gets alone.
    for name, own, tolerance in zip(pair, columns, (1e-5, 0.05), strict=True):
        alone = rcd_mm.fit(colours / "old", tmp_path / str(own.start), backbone=name).embed(colours / "old")
        ours, theirs = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (joined[:, own], alone))
        assert ours == pytest.approx(theirs, abs=tolerance)


def test_a_member_is_not_run_on_photos_that_it_has_read_alone(colours, tmp_path, monkeypatch):
    monkeypatch.setenv("RCD_CACHE", str(tmp_path / "cache"))
    options, ran, encode = {"weights": "none", "image_size": SIDE}, set(), encoder.encode
    rcd_mm.fit(colours / "old", tmp_path / "one", backbone=BACKBONE, **options)

    def note(member, *arguments, **more):
        ran.add(member.backbone.model_name)
        return encode(member, *arguments, **more)

    monkeypatch.setattr(encoder, "encode", note)
    rcd_mm.fit(colours / "old", tmp_path / "two", backbone=f"{BACKBONE}+test_vit", **options)
    assert ran == {"test_vit"}


def test_the_stored_model_names_no_file_and_knows_its_own_fit(model, pair, colours):
    assert pair[0] not in (model.folder / "model.json").read_text()
    assert model.description.record["pretraining"] == "tower + net"
    again = ("fit", colours / "old", "--out", model.folder, "--resume", "--backbone")
    assert "already holds the finished model" in rcd(*again, "+".join(pair)).said
    assert "differs from this fit" in refusal(*again, pair[0])


def test_what_cannot_be_joined_is_refused(pair, colours, tmp_path):
    command = ("fit", colours / "old", "--out", tmp_path, "--backbone", "+".join(pair))
    assert "Only the kernel method joins" in refusal(*command, "--method", "plain")
    assert "fits one backbone" in refusal(*command, "--weights", tmp_path / "weights.pth")
    assert choose_backbone(f"{BACKBONE}+timm/{BACKBONE}") == choose_backbone(BACKBONE)
    with pytest.raises(rcd_mm.RCDError, match="empty"):
        choose_backbone(f"{BACKBONE}+")


def test_it_learns_new_classes_and_a_new_threshold(model, colours, files, tmp_path):
    rcd_mm.update(model.folder, colours / "new", out=tmp_path / "updated")
    updated = rcd_mm.load(tmp_path / "updated")
    assert [each.closest for each in updated.predict(files)] == [path.parent.name for path in files]
    assert torch.equal(updated.classifier.backbone.gains, model.classifier.backbone.gains)
    assert rcd_mm.calibrate(model.folder, accept=0.7, out=tmp_path / "strict").threshold_value > model.threshold_value


def test_it_explains_by_both_members(model, colours):
    found = rcd_mm.explain(model, colours / "old/red/0.png", train=colours / "old")
    assert found.neighbours[0].similarity == pytest.approx(1, abs=1e-5)
    assert {each.label for each in found.neighbours} == {"red"}
    for network in member_networks(model.classifier.backbone):
        with network.register_forward_hook(lambda _, inputs, vector: vector.detach()):
            of_the_other = rcd_mm.explain(model, colours / "old/red/0.png").regions.weights
        assert not np.array_equal(of_the_other, found.regions.weights)
        assert of_the_other.max() == found.regions.weights.max() == 1


def test_discover_and_review_read_new_photos(model, colours, tmp_path):
    found = rcd_mm.discover(model, colours / "new", all_photos=True)
    kinds = [{Path(path).parent.name for path in each.paths} for each in found.candidates[: len(NEW)]]
    assert sorted(map(sorted, kinds)) == [[name] for name in NEW]
    options = {"train": colours / "old", "decisions": tmp_path / "decisions.csv", "out": tmp_path / "new"}
    with (
        rcd_mm.review(model, colours / "new", open_browser=False, wait=False, **options) as review,
        httpx.Client(base_url=review.url, trust_env=False, timeout=60) as client,
    ):
        assert len(photo_numbers(client)) >= len(NEW) * PHOTOS_A_CLASS


def test_the_server_gives_its_answers(model, files):
    with running(model.folder) as client:
        (answer,) = client.post("/predict", content=files[-1].read_bytes()).json()
    assert (answer["closest"], answer["score"]) == ("red", pytest.approx(model.predict(files[-1])[0].score))


@pytest.mark.onnx
def test_the_bundles_portable_file_gives_its_verdicts(model, files, tmp_path):
    rcd_mm.export(model.folder, tmp_path / "bundle", bundle=True)
    ours, theirs = model.predict(files), rcd_runtime.load(tmp_path / "bundle" / "model.onnx").predict(files)
    assert [each.prediction for each in theirs] == [each.prediction for each in ours]
    assert {each.prediction for each in ours} == {*OLD, None}
    assert [each.score for each in theirs] == pytest.approx([each.score for each in ours], abs=5e-3)


@pytest.mark.onnx
def test_the_int8_file_gives_nearly_its_verdicts(model, colours, files, tmp_path):
    rcd_mm.export(model.folder, tmp_path / "small.onnx", int8=True, data=colours / "old")
    pairs = zip(model.predict(files), rcd_runtime.load(tmp_path / "small.onnx").predict(files), strict=True)
    assert np.mean([ours.prediction == theirs.prediction for ours, theirs in pairs]) >= 0.9


def test_a_members_vit_is_made_lean_for_export():
    backbone = build(choose_backbone(f"{BACKBONE}+test_vit", "none", SIDE).config).eval()
    lean = lean_transformer(backbone, 255 * torch.rand(1, 3, SIDE, SIDE))
    assert {type(block).__name__ for block in member_networks(lean)[1].network.blocks} == {"_LeanBlock"}
