"""Vectors, maps and pretrained weights of backbones."""

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from rcd_mm.models.backbones import weights
from rcd_mm.models.backbones.pooling import encode, feature_channels
from rcd_mm.models.backbones.timm_encoder import TimmEncoder
from rcd_runtime.utils.errors import RCDError
from tests.models.parts import build, classifier, copy_of_state, differences, randn

SIDE = 64
SWIN = {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)}
NETWORKS = {"test_resnet": {}, "test_convnext": {}, "swin_base_patch4_window7_224": SWIN, "test_vit": {}}
DINOV2 = "facebook/dinov2-small"
WIDTH, HEADS, DEPTH, PATCH = 12, 2, 2, 14


def timm_network(name, side=SIDE, **options):
    """timm's own classifier, with every weight moved off its starting value."""
    size = {"img_size": side} if "swin" in name or "vit" in name else {}
    torch.manual_seed(1)
    network = timm.create_model(name, **NETWORKS[name], **size, **options).eval().requires_grad_(False)
    for weight in network.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return network


def encoder_from(path, name="test_resnet", side=SIDE, **options):
    encoder = TimmEncoder(name, pretrained=str(path), img_size=side, **NETWORKS.get(name, {}), **options)
    encoder.init_weights()
    return encoder.eval().requires_grad_(False)


def saved(network, folder):
    save_file(network.state_dict(), folder / "weights.safetensors")
    return folder / "weights.safetensors"


@pytest.mark.parametrize("name", NETWORKS)
def test_the_vector_is_what_timms_classifier_reads_and_the_map_is_channels_first(name, tmp_path):
    reference, images = timm_network(name), randn(3, 3, SIDE, SIDE)
    encoder = encoder_from(saved(reference, tmp_path), name)

    vector, no_map = encode(encoder, images, with_map=False)
    assert no_map is None
    assert vector.shape == (3, feature_channels(encoder, with_map=False))
    torch.testing.assert_close(reference.get_classifier()(vector), reference(images), atol=1e-4, rtol=1e-4)

    expected = reference.forward_features(images)
    if "swin" in name:
        expected = expected.permute(0, 3, 1, 2)
    elif "vit" in name:
        expected = expected[:, 1:].unflatten(1, (4, 4)).permute(0, 3, 1, 2)
    mean, feature_map = encode(encoder, images, with_map=True)
    assert feature_map.shape[1] == feature_channels(encoder, with_map=True)
    torch.testing.assert_close(feature_map, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(mean, expected.mean((2, 3)), atol=1e-4, rtol=1e-4)


def test_mmpretrains_own_backbones_are_pooled_and_measured():
    resnet = build({"type": "ResNet", "depth": 18, "stem_channels": 4, "base_channels": 4})
    before, images = copy_of_state(resnet), randn(2, 3, SIDE, SIDE)
    assert feature_channels(resnet, with_map=False) == 32
    assert not differences(before, resnet.state_dict())
    torch.testing.assert_close(encode(resnet, images, with_map=False)[0], resnet(images)[-1].mean((2, 3)))

    arch = {"embed_dims": 12, "num_layers": 1, "num_heads": 2, "feedforward_channels": 8}
    vit = build({"type": "VisionTransformer", "arch": arch, "img_size": 32})
    assert feature_channels(vit, with_map=False) == 12
    with pytest.raises(RCDError, match="out_type='featmap'"):
        feature_channels(vit, with_map=True)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("form", ["safetensors", "torch", "wrapped"])
def test_weights_from_a_file_survive_init_weights(name, form, tmp_path):
    reference, path = timm_network(name), tmp_path / "weights.pth"
    state = reference.state_dict()
    if form == "safetensors":
        path = saved(reference, tmp_path)
    else:
        torch.save({"state_dict": state} if form == "wrapped" else state, path)
    model = classifier("rcd", backbone={"model_name": name, "pretrained": str(path), "img_size": SIDE})
    assert differences(model.backbone.network.state_dict(), state)
    model.init_weights()
    assert not differences(model.backbone.network.state_dict(), state)


def test_a_second_init_weights_keeps_what_training_has_changed(tmp_path):
    model = classifier("plain", backbone={"pretrained": str(saved(timm_network("test_resnet"), tmp_path))})
    model.init_weights()
    next(model.backbone.parameters()).data.zero_()
    model.init_weights()
    assert not next(model.backbone.parameters()).any()


def test_a_position_table_is_resized_to_the_image(tmp_path):
    reference = timm_network("test_vit", side=96)
    reference.pos_embed[:, 1:] = 0.25
    table = encoder_from(saved(reference, tmp_path), "test_vit").network.pos_embed
    torch.testing.assert_close(table[:, 0], reference.pos_embed[:, 0])
    torch.testing.assert_close(table[0, 1:], torch.full((16, table.shape[2]), 0.25))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.write_text("<html>Not found</html>"), "does not hold weights"),
        (lambda path: torch.save(timm_network("test_vit").state_dict(), path), r"lacks \d+ tensors"),
        (lambda path: torch.save(timm_network("test_resnet", in_chans=1).state_dict(), path), "size mismatch"),
        (
            lambda path: torch.save(timm_network("test_resnet", layers=(1, 2, 1, 1)).state_dict(), path),
            r"no place for \d+ tensors, such as layer2\.1\.",
        ),
    ],
    ids=["missing", "not weights", "another network", "other shapes", "a deeper network"],
)
def test_a_wrong_weights_file_is_refused(write, message, tmp_path):
    write(tmp_path / "weights.pth")
    with pytest.raises(RCDError, match=message):
        encoder_from(tmp_path / "weights.pth")


def test_a_file_may_hold_two_classifiers_with_their_norms(tmp_path):
    small = {"embed_dim": (16, 32, 48), "depth": (1, 1, 1), "num_heads": (1, 1, 1)}
    reference = timm.create_model("levit_128s", img_size=SIDE, **small)
    encoder = encoder_from(saved(reference, tmp_path), "levit_128s", **small)
    assert "head_dist.bn.weight" in reference.state_dict().keys() - encoder.network.state_dict().keys()
    assert not differences(encoder.network.state_dict(), reference.state_dict())


@pytest.mark.parametrize("frozen", [False, True])
def test_only_a_frozen_backbone_stays_in_eval_mode(frozen):
    backbone = {"type": "TimmEncoder", "model_name": "test_resnet", "pretrained": False}
    head = {"type": "OpenSetLinearHead", "num_classes": 2}
    model = build({"type": "OpenSetClassifier", "backbone": backbone, "head": head, "frozen_backbone": frozen})
    for mode in (True, False, True):
        assert model.train(mode) is model
        for name, module in model.named_modules():
            assert module.training == (mode and not (frozen and name.startswith("backbone"))), name


@pytest.mark.parametrize(("name", "hint"), [("resnet_18", "resnet18"), ("resnet18.a1_in1", "resnet18.a1_in1k")])
def test_a_misspelt_name_gets_a_suggestion(name, hint):
    with pytest.raises(RCDError, match=f"timm has no .*{hint}"):
        TimmEncoder(name)


def hugging_face_dinov2():
    """A state as `transformers` names it, for 2 x 2 patches."""
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.mask_token": (1, WIDTH),
        "embeddings.position_embeddings": (1, 5, WIDTH),
    }
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH), "layernorm": (WIDTH,)}
    attention = ("attention.query", "attention.key", "attention.value", "output.dense")
    for block in (f"encoder.layer.{index}" for index in range(DEPTH)):
        shapes |= {f"{block}.layer_scale{n}.lambda1": (WIDTH,) for n in (1, 2)}
        layers |= {f"{block}.norm{n}": (WIDTH,) for n in (1, 2)}
        layers |= {f"{block}.attention.{part}": (WIDTH, WIDTH) for part in attention}
        layers |= {f"{block}.mlp.fc1": (4 * WIDTH, WIDTH), f"{block}.mlp.fc2": (WIDTH, 4 * WIDTH)}
    for layer, shape in layers.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    return {name: 0.5 * randn(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def dinov2_class_token(state, images):
    """The network's definition, read straight from those names."""

    def pair(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    def norm(tokens, name):
        return F.layer_norm(tokens, (WIDTH,), *pair(name), eps=1e-6)

    patches = F.conv2d(images, *pair("embeddings.patch_embeddings.projection"), stride=PATCH).flatten(2).mT
    tokens = torch.cat([state["embeddings.cls_token"].expand(len(images), 1, -1), patches], dim=1)
    tokens = tokens + state["embeddings.position_embeddings"]
    for block in (f"encoder.layer.{index}" for index in range(DEPTH)):
        normed = norm(tokens, f"{block}.norm1")
        projected = (F.linear(normed, *pair(f"{block}.attention.attention.{p}")) for p in ("query", "key", "value"))
        heads = F.scaled_dot_product_attention(*(part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in projected))
        attended = F.linear(heads.transpose(1, 2).flatten(2), *pair(f"{block}.attention.output.dense"))
        tokens = tokens + state[f"{block}.layer_scale1.lambda1"] * attended
        hidden = F.gelu(F.linear(norm(tokens, f"{block}.norm2"), *pair(f"{block}.mlp.fc1")))
        tokens = tokens + state[f"{block}.layer_scale2.lambda1"] * F.linear(hidden, *pair(f"{block}.mlp.fc2"))
    return norm(tokens, "layernorm")[:, 0]


def tiny_dinov2():
    return TimmEncoder(DINOV2, img_size=2 * PATCH, embed_dim=WIDTH, depth=DEPTH, num_heads=HEADS).eval()


def test_dinov2_from_hugging_face_computes_the_same_in_timm(tmp_path, monkeypatch):
    state, images = hugging_face_dinov2(), 0.1 * randn(3, 3, 2 * PATCH, 2 * PATCH)
    save_file(state, tmp_path / "model.safetensors")
    monkeypatch.setattr(weights, "hf_hub_download", lambda repository, file, **_: {DINOV2: tmp_path / file}[repository])
    encoder = tiny_dinov2()
    encoder.init_weights()
    torch.testing.assert_close(encoder(images), dinov2_class_token(state, images), atol=1e-4, rtol=1e-4)


def test_weights_are_fetched_only_when_training_starts_and_a_failure_says_what_to_do(monkeypatch):
    def offline(*args, **options):
        raise ConnectionError

    monkeypatch.setattr(weights, "hf_hub_download", offline)
    encoder = tiny_dinov2()
    with pytest.raises(RCDError, match=r"ConnectionError.*--weights FILE"):
        encoder.init_weights()
