"""Class names and descriptions, from the folders' names to the saved model and its updates."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.functional import normalize

import rcd_mm
import rcd_runtime
from rcd_mm.features.text import class_text
from rcd_mm.models.backbones.text_tower import encode_texts
from tests.apis.commands import QUICK, TINY, rcd, refusal
from tests.apis.conftest import NEW, OLD
from tests.models.tiny_transformers import LAYERS, publish

pytestmark = pytest.mark.usefixtures("only_copies_grouped")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<unk>", "<pad>", "unused", "this", "is", "a", "photo", "of", ".", "sky", "leaf", *OLD, *NEW]
LENGTH = 10
PINNED = ("--cfg-options", "model.head.name_weight=2")
"""The towers have random weights, so the photos would choose 0."""


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    """The folders of a plain backbone and of a SigLIP, and that SigLIP as the library runs it."""
    root = tmp_path_factory.mktemp("towers")
    publish("resnet", root / "net")
    text_config = LAYERS | {"vocab_size": len(WORDS), "max_position_embeddings": LENGTH}
    siglip = publish("siglip", root / "tower", text_config=text_config)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(root / "tower" / "tokenizer.json"))
    (root / "tower" / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    return root / "net", root / "tower", siglip


def joined(towers):
    return f"{towers[0]}+{towers[1]}"


@pytest.fixture(scope="module")
def model(towers, colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    command = ("fit", colours / "old", "--out", folder, "--describe", "Blue", "Sky", "--backbone", joined(towers))
    assert "at a weight of 2." in rcd(*command, *PINNED).out
    return rcd_mm.load(folder)


def by_the_library(siglip, words):
    tokens = [[WORDS.index(each) for each in f"this is a photo of {word} .".split()] for word in words]
    padded = torch.tensor([row + [1] * (LENGTH - len(row)) for row in tokens])
    return normalize(siglip.text_model(input_ids=padded).pooler_output)


def assert_holds(model, siglip, words):
    """Its text vectors give the cosines of these words with SigLIP's part of a photo's vector. None is for no text."""
    vectors = torch.tensor(model.embed([np.full((32, 32, 3), level, np.uint8) for level in (30, 200)]))
    expected = normalize(vectors[:, -12:]) @ by_the_library(siglip, [word or "a" for word in words]).T
    expected *= torch.tensor([word is not None for word in words])
    torch.testing.assert_close(vectors @ model.classifier.head.text_vectors.T, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pickup_truck", "pickup truck"),
        ("n02085620-Chihuahua", "chihuahua"),
        ("03 - GoldenRetriever", "golden retriever"),
        ("7-Up", "7 up"),
        ("iPhone  1.5", "iphone 1.5"),
        ("Äpfel", "äpfel"),
    ],
)
def test_a_folders_name_becomes_plain_text(name, words):
    assert class_text(name) == f"this is a photo of {words}."


def test_the_tower_reads_a_long_text_as_far_as_it_can(towers):
    long, longer = encode_texts(str(towers[1]), ["sky " * LENGTH, "sky " * LENGTH + "leaf"])
    assert torch.equal(long, longer)


def test_the_model_holds_the_text_vectors_and_no_tower(model, towers):
    assert_holds(model, towers[2], ["sky", "green", "red"])
    assert not [key for key in safetensors.torch.load_file(model.folder / "model.safetensors") if "text_model" in key]
    assert str(towers[1]) not in (model.folder / "model.json").read_text()


def test_the_names_move_the_scores_and_numbers_do_not(model, towers, colours, tmp_path):
    for number, name in enumerate(OLD):
        shutil.copytree(colours / "old" / name, tmp_path / "numbered" / str(number))
    scores = []
    for data, weight in ((tmp_path / "numbered", 2), (colours / "old", 0)):
        options = {"backbone": joined(towers), "cfg_options": {"model.head.name_weight": weight}}
        plain = rcd_mm.fit(data, tmp_path / str(weight), **options)
        assert plain.classifier.head.text_vectors is None
        scores.append(plain.predict(colours / "new/amber/0.png")[0].score)
    assert scores[0] == scores[1] != pytest.approx(model.predict(colours / "new/amber/0.png")[0].score, abs=1e-3)


def test_an_update_reads_new_names_and_keeps_the_descriptions(model, towers, colours, tmp_path):
    rcd("update", model.folder, colours / "new", "--out", tmp_path, "--remove", "red", "--describe", "green", "leaf")
    updated = rcd_mm.load(tmp_path)
    assert_holds(updated, towers[2], ["sky", "leaf", *NEW])
    assert updated.description.record["descriptions"] == {"blue": "Sky", "green": "leaf"}
    restored = rcd_mm.update(tmp_path, out=tmp_path, overwrite=True, descriptions={"blue": ""}).model
    assert_holds(restored, towers[2], ["blue", "leaf", *NEW])


def test_a_description_follows_a_new_name_and_no_merged_class(model, tmp_path):
    for new, descriptions in (("azure", {"azure": "Sky"}), ("green", None)):
        updated = rcd_mm.update(model.folder, rename={"blue": new}, out=tmp_path / new).model
        assert updated.description.record.get("descriptions") == descriptions


def test_without_the_tower_a_new_class_is_taught_and_is_named_later(model, towers, colours, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("RCD_CACHE", str(tmp_path / "another machine"))
        result = rcd_mm.update(model.folder, colours / "new", out=tmp_path / "one")
    assert "without their names: 'amber', 'cyan', 'magenta'" in " ".join(result.notes)
    assert_holds(result.model, towers[2], ["sky", "green", "red", None, None, None])
    assert min(min(each.after.accuracy, each.after.accepted) for each in result.classes[3:]) >= 0.75
    later = rcd_mm.update(tmp_path / "one", out=tmp_path / "two", accept=0.9).model
    assert_holds(later, towers[2], ["sky", "green", "red", *NEW])


def test_descriptions_that_cannot_apply_are_named(model, towers, colours, tmp_path):
    fit = ("fit", colours / "old", "--out", tmp_path / "model")
    assert "'green'" in refusal(*fit, *TINY, "--describe", "grean", "leaf")
    assert "0 to 300" in refusal(*fit, *TINY, "--describe", "green", "leaf " * 100)
    assert "Only the kernel method" in refusal(*fit, *QUICK, "--describe", "green", "leaf")
    assert "reads no text" in rcd(*fit, *TINY, "--describe", "green", "leaf").said
    assert "reads no text" in rcd("update", fit[-1], "--out", tmp_path / "new", "--describe", "green", "leaf").said
    again = ("fit", colours / "old", "--out", model.folder, "--resume", "--backbone", joined(towers), *PINNED)
    assert "descriptions.blue" in refusal(*again)


def test_compare_reads_the_names(towers, colours, monkeypatch):
    given, fit = [], rcd_mm.KernelClassifier.fit

    def note(head, *arguments, **options):
        given.append(torch.stack(list(options["text_vectors"].values())))
        return fit(head, *arguments, **options)

    monkeypatch.setattr(rcd_mm.KernelClassifier, "fit", note)
    rcd_mm.compare(colours / "old", methods=["kernel"], backbones=[str(towers[1])])
    torch.testing.assert_close(given[-1], by_the_library(towers[2], OLD), atol=1e-4, rtol=0)


@pytest.mark.onnx
def test_the_int8_file_is_fitted_with_the_names(model, colours, tmp_path):
    files = sorted((colours / "all").glob("*/1?.png"))
    rcd_mm.export(model.folder, tmp_path / "small.onnx", int8=True, data=colours / "old")
    theirs = np.array([each.score for each in rcd_runtime.load(tmp_path / "small.onnx").predict(files)])
    without = rcd_mm.load(model.folder)
    without.classifier.head.name_weight = None
    named, plain = (np.array([each.score for each in ours.predict(files)]) for ours in (model, without))
    assert np.abs(theirs - named).mean() < np.abs(theirs - plain).mean() / 2
