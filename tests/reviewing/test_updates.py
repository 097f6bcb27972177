"""Which folder a review writes, and what a later review knows of it."""

import shutil

import pytest

import rcd_mm
from rcd_runtime.utils.errors import RCDError
from tests.reviewing.scene import NEW, contents, decide, photo_numbers, updated


@pytest.fixture
def birds(scene, tmp_path):
    return shutil.copytree(scene / "model", tmp_path / "work" / "birds")


def models_beside(folder):
    return sorted(file.parent.name for file in folder.parent.glob("*/model.json"))


def test_each_update_replaces_the_last_and_a_withdrawn_decision_leaves_no_trace(start, birds, model):
    review, client = start(birds, train=None, out=None, decisions=None)
    numbers = photo_numbers(client)
    amber, cyan = ([photo for name, photo in numbers.items() if name.startswith(kind)] for kind in NEW)
    decide(client, dict.fromkeys(amber, "amber"))
    updated(client)
    decide(client, dict.fromkeys(amber) | dict.fromkeys(cyan, "cyan"))
    updated(client, level=0.8)
    assert rcd_mm.load(birds.with_name("birds-2")).classes == [*model.classes, "cyan"]
    review.close()

    birds = birds.parent.rename(birds.parent.with_name("moved")) / "birds"
    review, client = start(birds, train=None, out=None, decisions=None)
    assert review.updated_model == birds.with_name("birds-2")
    decide(client, dict.fromkeys(amber, "amber"))
    assert updated(client)["level"] == 0.8
    assert models_beside(birds) == ["birds", "birds-2"]
    assert [rcd_mm.load(birds.with_name(name)).classes[3:] for name in models_beside(birds)] == [[], [*NEW]]


@pytest.mark.parametrize("edited", ["model.json", "audit.csv"])
def test_an_update_that_was_worked_on_is_never_replaced(start, birds, edited):
    review, client = start(birds, train=None, out=None)
    decide(client, {0: "gull", 1: "gull"})
    updated(client)
    review.close()
    file = birds.with_name("birds-2") / edited
    file.write_bytes(file.read_bytes().replace(b"gull", b"tern") + b"\n")
    before = contents(file.parent)
    with pytest.raises(RCDError, match="changed"):
        start(birds, out=file.parent)
    updated(start(birds, train=None, out=None)[1])
    assert (models_beside(birds), contents(file.parent)) == (["birds", "birds-2", "birds-3"], before)


def test_only_a_sound_record_of_the_same_model_is_followed(start, birds, tmp_path):
    review, client = start(birds, train=None)
    updated(client, level=0.8)
    review.close()
    (record,) = tmp_path.glob(".decisions.csv*.last_update")
    written, other = record.read_bytes(), rcd_mm.calibrate(birds, accept=0.7, out=tmp_path / "other")
    for model, text in ((other, written), (birds, written[:40]), (birds, b"[]"), (birds, b'{"folder": 1}')):
        record.write_bytes(text)
        with pytest.raises(RCDError, match="already holds a model"):
            start(model)
    record.write_bytes(written)
    shutil.rmtree(tmp_path / "new")
    review, client = start(birds, train=None)
    assert review.updated_model is None
    assert "nothing to teach" in client.post("api/update", json={}).json()["error"]
