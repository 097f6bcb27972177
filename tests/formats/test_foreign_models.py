"""Loading a folder that someone else wrote runs none of its code, and follows no path or address in it."""

import json
import socket
import sys
import zlib

import pytest
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from rcd_mm.store.description import settings_checksum
from tests.apis.commands import predicted, refusal

ADDRESS = "https://models.invalid/weights.pth"
STOCK = {"type": "ResNet", "depth": 18}


@pytest.fixture(autouse=True)
def _watch(folder, monkeypatch):
    """The folder holds a module that could be imported. Neither that nor the network may be reached."""
    reached = []
    (folder / "stowaway.py").write_text("class Part: pass")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(folder)

    def note(*arguments, **options):
        reached.append(arguments)
        raise OSError

    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect"), (torch, "load")):
        monkeypatch.setattr(owner, name, note)
    yield
    assert not reached
    assert sys.modules.pop("stowaway", None) is None


def publish(folder, description):
    """With sound checksums, which any author can compute."""
    description["weights_crc32"] = zlib.crc32((folder / "model.safetensors").read_bytes())
    description["settings_crc32"] = settings_checksum(description)
    (folder / "model.json").write_text(json.dumps(description))
    return folder


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"type": "stowaway.Part"}, "not a registered part"),
        ({"head": {"type": "stowaway.Part", "num_classes": 3}}, "not a registered part"),
        ({"backbone": {**STOCK, "norm_cfg": {"type": "stowaway.Part"}}}, "not a registered part"),
        ({"score": {"type": "stowaway.Part"}}, "score"),
        ({"type": "ImageClassifier"}, "not an open-set classifier"),
        ({"backbone": {**STOCK, "_scope_": "stowaway"}}, "'_scope_'"),
        ({"backbone": {**STOCK, "init_cfg": {"type": "Pretrained", "checkpoint": ADDRESS}}}, "'init_cfg'"),
        ({"backbone": {"type": "TimmEncoder", "model_name": "test_vit", "pretrained": True}}, "'pretrained'"),
        ({"backbone": {"type": "TimmEncoder", "model_name": "test_vit", "checkpoint_path": "a"}}, "'checkpoint_path'"),
        ({"backbone": {"type": "TimmEncoder", "model_name": "hf-hub:nobody/nothing"}}, "no path, address or code"),
        ({"backbone": {"type": "TIMMBackbone", "model_name": "test_vit"}}, "a stored model may not"),
        ({"backbone": {"type": "HuggingFaceClassifier", "model_name": "nothing"}}, "a stored model may not"),
        ({"backbone": {"type": "OfflineTIMMBackbone", "model_name": "test_vit", "norm_layer": "stowaway.Part"}}, "BN"),
    ],
)
def test_only_registered_parts_are_built(parts, message, description, folder, pinned):
    description["model"] |= parts
    assert message in refusal("predict", publish(folder, description), pinned / "photos")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"type": "stowaway.Part"}, "not a registered part"),
        ({"type": "RandomApply", "transforms": [{"type": "stowaway.Part"}], "prob": 1}, "not a registered part"),
        ({"type": "LoadImageFromFile"}, "a stored model may not"),
        ({"type": "torchvision/ConvertImageDtype", "dtype": "float if __import__('stowaway') else 0"}, "or code"),
    ],
)
def test_only_registered_transforms_are_built(step, message, description, folder, pinned):
    description["pipeline"].insert(1, step)
    assert message in refusal("predict", publish(folder, description), pinned / "photos")


def test_a_pickle_in_the_place_of_the_weights_is_not_unpickled(description, folder, pinned):
    (folder / "model.safetensors").write_bytes(b"cstowaway\nPart\n.")
    assert "damaged" in refusal("predict", publish(folder, description), pinned / "photos")


def test_configs_imports_and_addresses_beside_the_model_are_ignored(description, folder, pinned):
    (folder / "fit_config.py").write_text("import stowaway")
    description |= {"custom_imports": {"imports": ["stowaway"]}, "load_from": ADDRESS}
    description["record"] |= {"data": ADDRESS, "pretraining": ADDRESS}
    edited, original = (
        predicted(model, pinned / "photos") for model in (publish(folder, description), pinned / "model")
    )
    assert [row | {"model_id": ""} for row in edited] == [row | {"model_id": ""} for row in original]


@pytest.mark.parametrize("sound_checksums", [False, True])
def test_a_description_of_a_huge_network_is_refused_before_it_is_built(sound_checksums, description, folder, pinned):
    description["model"]["backbone"] = {"type": "TimmEncoder", "model_name": "vit_huge_patch14_224"}
    (folder / "model.json").write_text(json.dumps(description))
    sizes = []
    with register_module_parameter_registration_hook(lambda _, __, weight: sizes.append(weight.numel())):
        error = refusal("predict", publish(folder, description) if sound_checksums else folder, pinned / "photos")
    assert ("far larger network" if sound_checksums else "was edited") in error
    assert sum(sizes) <= (60_000_000 if sound_checksums else 0)


def test_a_pipeline_of_huge_images_is_refused(description, folder, pinned):
    description["pipeline"][0]["short_side"] = 100_000
    assert "the limit is 8192" in refusal("predict", publish(folder, description), pinned / "photos")
