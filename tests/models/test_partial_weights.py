import pytest
import torch
from safetensors.torch import load_file

from rcd_mm.models.backbones.partial_weights import PartialWeights
from rcd_runtime import RCDError
from tests.models.hub import NAME, REVISION, serving
from tests.models.parts import differences
from tests.models.test_named_backbones import loaded
from tests.models.tiny_transformers import publish

TOKENS = "text_model.embeddings.token_embedding.weight"


@pytest.fixture
def tower(tmp_path):
    return publish("siglip", tmp_path / "source").vision_model


@pytest.fixture
def hub(tower, tmp_path, monkeypatch):
    with serving(tmp_path / "source", tmp_path, monkeypatch) as server:
        yield server


def test_a_vision_tower_is_fetched_alone_and_once(tower, tmp_path, monkeypatch):
    with serving(tmp_path / "source", tmp_path, monkeypatch) as hub:
        parts = PartialWeights(NAME)
        whole = load_file(tmp_path / "source" / "model.safetensors")
        assert parts.bytes_to_fetch(whole) == sum(each.nbytes for each in whole.values())
        assert not differences(loaded(NAME).network.state_dict(), tower.state_dict())
    text = sum(each.nbytes for key, each in whole.items() if key.startswith("text_model"))
    assert parts.bytes_to_fetch(whole) == text
    assert sum(hub.sent) == sum(file.stat().st_size for file in (tmp_path / "source").iterdir()) - text
    assert not differences(loaded(NAME).network.state_dict(), tower.state_dict())


def test_rows_are_those_of_the_file_and_a_damaged_part_is_fetched_again(hub, tmp_path):
    wanted = load_file(tmp_path / "source" / "model.safetensors")[TOKENS][[7, 2, 7]]
    for name in (str(tmp_path / "source"), NAME):
        assert torch.equal(PartialWeights(name).rows(TOKENS, [7, 2, 7]), wanted)
    assert hub.sent[2:] == [wanted[0].nbytes] * 2
    for part in (tmp_path / "assets").rglob(f"{REVISION}-*"):
        part.write_bytes(b"cut")
    assert torch.equal(PartialWeights(NAME).rows(TOKENS, [7, 2, 7]), wanted)
    assert len(hub.sent) == 8
    with pytest.raises(IndexError, match="only 8 rows"):
        PartialWeights(NAME).rows(TOKENS, [8])


def test_weights_in_another_form_are_fetched_whole(hub, tower, tmp_path):
    file = tmp_path / "source" / "model.safetensors"
    torch.save(load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()
    assert not differences(loaded(NAME).network.state_dict(), tower.state_dict())


def test_a_server_that_ignores_ranges_gives_no_wrong_weights(hub):
    hub.has_ranges = False
    with pytest.raises(RCDError, match="does not send the parts"):
        loaded(NAME)


def test_a_header_past_the_limit_is_not_read(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(RCDError, match=r"header of .* is larger than the limit of 100 MB"):
        PartialWeights(str(tmp_path))
