"""MCM on tiny random towers, against the models of transformers."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import rcd_mm
from rcd_mm.apis.runs import train
from tests.apis.commands import TINY, csv_rows, rcd, refusal
from tests.models.tiny_transformers import LAYERS, MEAN, SIDE, STD, publish
from tests.tiny import KNOWN, tiny_config

tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<unk>", "<pad>", "this", "is", "a", "<end>", "photo", "of", ".", "clear", "sky", *KNOWN]
LENGTH = 10


@pytest.fixture(scope="module", params=["siglip", "clip", "clip in torch's format"])
def tower(request, tmp_path_factory):
    """A model's folder, and the model as the library runs it."""
    folder, kind = tmp_path_factory.mktemp("tower"), request.param.split()[0]
    text = LAYERS | {"vocab_size": len(WORDS), "max_position_embeddings": LENGTH, "eos_token_id": WORDS.index("<end>")}
    model = publish(kind, folder, text_config=text, **({"projection_dim": 7} if kind == "clip" else {}))
    if "torch" in request.param:
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    ending = [("<end>", WORDS.index("<end>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", special_tokens=ending)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    return folder, model


def by_the_library(model, images, names):
    """The largest softmax of the cosines, and its class."""
    tokens = [[WORDS.index(word) for word in f"this is a photo of {name} . <end>".split()] for name in names]
    padded = torch.tensor([row + [1] * (LENGTH - len(row)) for row in tokens])
    pixels = torch.tensor((np.stack(images) / 255 - MEAN) / STD).permute(0, 3, 1, 2).float()
    outputs = model(input_ids=padded, pixel_values=pixels)
    return (outputs.image_embeds @ outputs.text_embeds.T).softmax(1).max(1)


def test_a_saved_model_scores_as_the_library_does_and_photos_only_set_its_threshold(
    tower, photos, tmp_path, monkeypatch
):
    monkeypatch.setenv("RCD_CACHE", str(tmp_path / "cache"))
    command = ("fit", photos, "--out", tmp_path / "model", "--method", "mcm", "--backbone", tower[0])
    assert "Fit without --method" in rcd(*command, "--describe", "blue", "clear sky", "--accept", 0.9).said
    images = list(np.random.default_rng(0).integers(256, size=(8, SIDE, SIDE, 3), dtype=np.uint8))
    model, expected = rcd_mm.load(tmp_path / "model"), by_the_library(tower[1], images, ["clear sky", "green", "red"])
    answers = model.predict(list(map(Image.fromarray, images)))
    assert [each.score for each in answers] == pytest.approx(expected.values.tolist(), abs=1e-5)
    assert [each.closest for each in answers] == [list(KNOWN)[label] for label in expected.indices]
    scores = sorted(each.score for name in KNOWN for each in model.predict(sorted((photos / "train" / name).iterdir())))
    assert answers[0].threshold == pytest.approx(scores[11], abs=1e-6)  # The floor(0.1 * 121)-th lowest.
    assert model.assessment.unknown_photos == 10


@pytest.mark.parametrize("tower", ["clip"], indirect=True)
def test_a_config_gives_the_same_scores_and_other_commands_take_the_model(tower, photos, tmp_path):
    rcd_mm.fit(photos, tmp_path / "fitted", method="mcm", backbone=tower[0], resize="crop")
    (tested,) = rcd_mm.evaluate(tmp_path / "fitted", photos).values()
    options = {"model.backbone": {"_delete_": True, "type": "TimmEncoder", "model_name": str(tower[0])}}
    train(tiny_config(photos, tmp_path / "run", "mcm", frozen=True, options=options), quiet=True)
    scores = [float(row["score"]) for row in csv_rows(tmp_path / "run" / "predictions.csv")]
    assert scores == pytest.approx(tested.predictions.scores.tolist(), abs=1e-6)
    assert [each.method for each in rcd_mm.compare(photos, methods=["mcm"], backbones=[str(tower[0])])] == ["mcm"]
    assert "is a zero-shot model" in refusal("update", tmp_path / "fitted", photos, "--out", tmp_path / "updated")


@pytest.mark.parametrize("tower", ["siglip"], indirect=True)
def test_what_mcm_cannot_use_is_refused(tower, photos, tmp_path):
    command = ("fit", photos, "--out", tmp_path / "model", "--method", "mcm")
    assert "needs one CLIP or SigLIP" in refusal(*command, *TINY)
    for flags, cause in {
        ("--finetune",): "trains nothing, so '--finetune'",
        ("--score", "knn"): "knn learns from photos",
        ("--describe", "blue", "7"): "none of their own: 'blue'",
        ("--describe", "blue", "Red"): "none of their own: 'blue', 'red'",
    }.items():
        assert cause in refusal(*command, "--backbone", tower[0], *flags)
