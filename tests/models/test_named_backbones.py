"""Backbones chosen by name, against their own libraries."""

import json

import pytest
import timm
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

from rcd_mm.models.backbones import transformers_encoder, weights
from rcd_mm.models.backbones.choice import choose_backbone
from rcd_mm.models.backbones.pooling import encode, feature_channels
from rcd_mm.models.backbones.timm_encoder import TimmEncoder
from rcd_runtime.utils.errors import RCDError
from tests.models.parts import build, differences, randn
from tests.models.tiny_transformers import KINDS, SIDE, publish, random_model, transformers


def loaded(*choice):
    backbone = build(choose_backbone(*choice).config)
    backbone.init_weights()
    return backbone.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("cait_xxs24_384", 384),
        ("botnet26t_256", 256),
        ("halonet26t", 256),
        ("crossvit_tiny_240", 240),
        ("test_resnet", 224),
        ("facebook/dinov2-base", 224),
    ],
)
def test_a_model_that_fixes_its_size_brings_it(name, side):
    assert choose_backbone(name).image_size == choose_backbone(name).config["img_size"] == side
    assert choose_backbone(name, image_size=64).config["img_size"] == 64


@pytest.mark.parametrize("prefix", ["timm/", "hf-hub:timm/"])
def test_timms_hub_names_are_its_own_names(prefix):
    assert choose_backbone(f"{prefix}test_vit.r160_in1k") == choose_backbone("test_vit.r160_in1k")
    assert TimmEncoder(f"{prefix}test_resnet").model_name == "test_resnet"
    with pytest.raises(RCDError, match="not published by timm"):
        choose_backbone("hf-hub:someone/test_vit")


def test_asking_for_batch_norm_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    assert [choose_backbone(name).has_batch_norm for name in ("test_resnet", "test_vit")] == [True, False]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("size", ["small", "giant"])
def test_dinov2_equals_transformers_at_another_size_than_its_tables(size, tmp_path):
    shape = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "use_swiglu_ffn": size == "giant"}
    reference, images = random_model("Dinov2Model", **shape, image_size=518, patch_size=14), randn(2, 3, 224, 224)
    reference.save_pretrained(tmp_path)
    file = str(tmp_path / "model.safetensors")
    encoder = TimmEncoder(f"facebook/dinov2-{size}", file, embed_dim=12, depth=1, num_heads=2).eval()
    encoder.init_weights()
    torch.testing.assert_close(encoder(images), reference(images).pooler_output, atol=1e-5, rtol=0)


def test_dinov2_draws_random_weights_only_if_they_stay():
    tiny = {"img_size": 28, "embed_dim": 12, "depth": 1, "num_heads": 2}
    torch.manual_seed(0)
    expected = timm.create_model("vit_small_patch14_dinov2", num_classes=0, **tiny)
    torch.manual_seed(0)
    TimmEncoder("facebook/dinov2-small", pretrained=True, **tiny)
    network = TimmEncoder("facebook/dinov2-small", pretrained=False, **tiny).network
    assert not differences(network.state_dict(), expected.state_dict())


def test_a_file_is_requested_only_once(monkeypatch):
    requests = []

    def download(repository, file, local_files_only=False):
        if not local_files_only:
            requests.append(file)
        if file not in requests:
            raise LocalEntryNotFoundError(file)
        return file

    monkeypatch.setattr(weights, "hf_hub_download", download)
    assert [weights.model_file("a/b", ["weights"]).name for _ in range(2)] == ["weights"] * 2
    assert requests == ["weights"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_vector_is_the_one_that_the_published_model_uses(kind, tmp_path, capfd):
    reference, images = publish(kind, tmp_path, shard_size="4KB"), randn(3, 3, SIDE, SIDE)
    capfd.readouterr()
    backbone = loaded(str(tmp_path))
    assert capfd.readouterr() == ("", "")
    vector, _ = encode(backbone, images, with_map=False)
    assert vector.shape[1] == feature_channels(backbone, with_map=False)
    if hasattr(reference, "vision_model"):
        torch.testing.assert_close(vector, reference.vision_model(images).pooler_output)
    else:
        torch.testing.assert_close(reference.classifier(vector), reference(images).logits)


@pytest.mark.parametrize(
    ("file", "processor"),
    [
        ("preprocessor", {"feature_extractor_type": "MobileViTFeatureExtractor", "crop_size": 64, "size": 64}),
        ("preprocessor", {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 384}}),
        ("preprocessor", {"image_processor_type": "ViTImageProcessorFast", "size": 48, "crop_size": 32}),
        ("processor", {"image_processor": {"image_processor_type": "CLIPImageProcessor", "size": 40, "crop_size": 40}}),
    ],
    ids=["implied BGR", "shortest edge", "implied mean and no crop", "inside a processor"],
)
def test_the_images_are_those_that_the_models_own_processor_makes(file, processor, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    (tmp_path / f"{file}_config.json").write_text(json.dumps(processor))
    colour, choice = torch.tensor([200.0, 100, 30]), choose_backbone(str(tmp_path), "none")
    photo = colour.byte()[:, None, None].expand(3, 90, 90)
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path)(photo, return_tensors="pt").pixel_values[0]
    ours = (colour - torch.tensor(choice.mean)) / torch.tensor(choice.std)
    assert expected.shape[1:] == (choice.image_size,) * 2
    torch.testing.assert_close(ours.flip(0) if choice.config.get("bgr") else ours, expected[:, 5, 5])


def test_another_size_resizes_the_table_and_the_map_has_no_class_token(tmp_path):
    reference, images = publish("vit", tmp_path), randn(2, 3, 48, 48)
    tokens = reference.vit(images, interpolate_pos_encoding=True).last_hidden_state
    _, feature_map = encode(loaded(str(tmp_path), None, 48), images, with_map=True)
    torch.testing.assert_close(feature_map, tokens[:, 1:].unflatten(1, (6, 6)).permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("swin", {}, "it lacks"),
        ("vit", {"num_hidden_layers": 2}, "no place for"),
        ("vit", {"intermediate_size": 8}, "another shape"),
    ],
)
def test_the_weights_of_another_model_are_refused(kind, changes, message, tmp_path):
    publish("vit", tmp_path / "ours")
    publish(kind, tmp_path / "other", **changes)
    with pytest.raises(RCDError, match=message):
        loaded(str(tmp_path / "ours"), tmp_path / "other" / "model.safetensors")


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ({"model_type": "vit", "attn_implementation": "flash_attention_2"}, "is no setting"),
        ({"model_type": "vit", "_attn_implementation": "flash_attention_2"}, "is no setting"),
        ({"model_type": "vit", "auto_map": {"AutoModel": "theirs.Model"}}, "is no setting"),
        ({"model_type": "theirs.Model"}, "has no model of type"),
        ({"model_type": "timm_wrapper"}, "not a plain image encoder"),
        ({"model_type": "detr"}, "not a plain image encoder"),
        ({"model_type": "bert"}, "not a plain image encoder"),
    ],
)
def test_an_architecture_cannot_name_code_or_another_model(architecture, message):
    with pytest.raises(RCDError, match=message):
        build({"type": "TransformersEncoder", "architecture": architecture})


def test_code_that_a_published_config_names_is_dropped(tmp_path):
    publish("vit", tmp_path)
    plain, file = choose_backbone(str(tmp_path)), tmp_path / "config.json"
    named = {"auto_map": {"AutoModel": "theirs.Model"}, "attn_implementation": "flash_attention_2"}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    assert choose_backbone(str(tmp_path)) == plain


def test_a_missing_library_or_file_is_named(tmp_path, monkeypatch):
    with pytest.raises(RCDError, match=r"Could not read config\.json"):
        choose_backbone(str(tmp_path))
    monkeypatch.setattr(transformers_encoder, "version", {"transformers": "5.27.1", "torch": "2.1.2+cpu"}.get)
    with pytest.raises(RCDError, match=r'pip install "torch>=2\.6"'):
        choose_backbone(str(tmp_path))
    monkeypatch.setattr(transformers_encoder, "find_spec", lambda name: None)
    with pytest.raises(RCDError, match='pip install "transformers'):
        choose_backbone(str(tmp_path))
    assert choose_backbone("facebook/dinov2-base").config["type"] == "TimmEncoder"
