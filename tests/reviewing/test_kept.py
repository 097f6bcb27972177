"""The loop from a served model's kept photos to a better model in service."""

import io
import math
import shlex
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

import rcd_mm
from rcd_runtime.server.describing import next_steps
from tests.apis.commands import rcd, refusal
from tests.reviewing.scene import ARABIC, KNOWN, NEW, decide, photo_numbers, until
from tests.runtime.server.serving import files, running
from tests.tiny import photo, without_near_duplicates


def drawn(colour, count, rng):
    buffers = [io.BytesIO() for _ in range(count)]
    for buffer in buffers:
        photo(colour, rng).save(buffer, "PNG")
    return [buffer.getvalue() for buffer in buffers]


@pytest.fixture
def live(scene, tmp_path):
    return shutil.copytree(scene / "model", tmp_path / "live model")


def test_a_new_class_goes_from_drift_through_a_review_into_service(live, start, visit, tmp_path):
    rng, kept = np.random.default_rng(1), tmp_path / "kept"

    def choose(photos):
        given = [{"name": f"{n}.png", "mimeType": "image/png", "buffer": each} for n, each in enumerate(photos)]
        service.set_input_files("#files", given)

    with running(live, keep=kept, reload_seconds=0.02, keep_seconds=0.02) as client:
        service, first = visit(client.server.address), rcd_mm.load(live).id
        choose([each for colour in KNOWN.values() for each in drawn(colour, 2, rng)])
        expect(service.locator("#drift p")).to_contain_text("No drift is flagged.")
        client.post("/predict", files=files(*drawn(NEW["amber"], 40, rng)))
        expect(service.locator("#drift h2")).to_have_text("The photos have drifted")
        expect(service.locator("#steps pre").first).to_have_text(f"rcd review '{live}' {kept}")
        until(lambda: sum(len(part.read_text().splitlines()) - 1 for part in kept.glob("answers/*.csv")) == 46)

        review = visit(start(photos=kept, train=None, out=live, overwrite=True)[0].url + "#groups/1")
        review.click("text=Name this group")
        review.fill("#picker input", "amber")
        review.keyboard.press("Enter")
        review.click("[data-do=update]")
        expect(review.locator("#panel .figure", has_text="Classes").first).to_contain_text("3 → 4")

        service.bring_to_front()
        expect(service.locator("#model-id")).to_have_text(second := rcd_mm.load(live).id)
        expect(service.locator("#drift h2")).to_have_text("Drift")
        choose(drawn(NEW["amber"], 9, rng))
        expect(service.locator("article .model")).to_have_text([f"Model {second}"] * 9 + [f"Model {first}"] * 6)
        assert service.locator("article h2").all_inner_texts().count("amber") >= 6


def test_the_cap_spares_decided_photos_for_an_update_but_not_for_a_calibration(live, start, tmp_path):
    rng, kept, options = np.random.default_rng(3), tmp_path / "kept", {"keep_mb": 1, "keep_sample": 0}
    kept.mkdir(0o755)
    amber = drawn(NEW["amber"], 8, rng)
    with running(live, keep=kept, **options) as client:
        client.post("/predict", files=[("files", ("a;=1+1", each)) for each in amber])
    assert {folder.stat().st_mode & 0o077 for folder in kept.iterdir() if folder.is_dir()} == {0}
    assert next(kept.glob("answers/*")).read_text().count(",a;'=1+1\n") == 8
    review, page = start(photos=kept, train=None)
    numbers = sorted(photo_numbers(page).values())
    decide(page, dict.fromkeys(numbers[:7], "amber"))
    decide(page, {numbers[6]: None})
    review.close()

    (after_a_power_cut := max(kept.glob("rejected/*"))).write_bytes(b"")
    with running(live, keep=kept, **options) as client:
        assert not after_a_power_cut.exists()
        client.post("/predict", files=files(*(each + bytes(400_000) for each in drawn(NEW["cyan"], 3, rng))))
    assert [path.read_bytes() for path in sorted(kept.glob("decided/*"))] == amber[:6]
    assert len(list(kept.glob("rejected/*"))) == 2
    assert rcd_mm.update(live, review.decisions_file, out=tmp_path / "next", keep_all=True).added == 6
    assert "holds no sample" in refusal("calibrate", live, review.decisions_file)


def serve_and_label(model, kept, rng):
    """Serves known photos in dimmer light among new ones. Returns the true label of each kept file."""
    colours = {name: np.multiply(colour, 0.8) for name, colour in KNOWN.items()} | {"amber": NEW["amber"]}
    truth = {each: name for name, colour in colours.items() for each in drawn(colour, 25, rng)}
    photos = list(truth)
    with running(model, keep=kept, keep_sample=0.5) as client:
        client.post("/predict", files=files(*(photos[row] for row in rng.permutation(len(photos)))))
    return {path: truth[path.read_bytes()] for path in sorted(kept.rglob("*.png")) if path.read_bytes() in truth}


def save_decisions(file, labels):
    rows = [f'{path},"{label.replace(chr(34), 2 * chr(34))}"' for path, label in labels.items()]
    file.write_text("\n".join(["path,label", *rows]), encoding="utf-8")


@without_near_duplicates()
def test_only_a_whole_reviewed_sample_sets_the_threshold(live, model, tmp_path):
    rng, kept, decisions = np.random.default_rng(2), tmp_path / "kept", tmp_path / "live model-decisions.csv"
    labels = serve_and_label(live, kept, rng)
    sample = [path for path in labels if path.parent.name == "sample"]
    _, _, calibrate, update = (shlex.split(line)[1:] for step in next_steps(live, kept) for line in step.commands)
    assert "have no labels" in refusal(*calibrate)
    save_decisions(decisions, {path: labels[path] for path in labels if path not in sample})
    assert "only the sample can set a threshold" in refusal("calibrate", live, decisions)
    rejected = {path: label for path, label in labels.items() if not model.predict(path)[0].known}
    save_decisions(decisions, rejected)
    assert "photos with no decision" in refusal(*calibrate)

    # A power cut emptied one, and the last two came after the review.
    (emptied := sample.pop(3)).write_bytes(b"")
    del labels[emptied]
    rejected.pop(emptied, None)
    save_decisions(decisions, {path: labels[path] for path in labels if path not in sample[-2:]})
    scores = sorted(each.score for each in model.predict([path for path in sample[:-2] if labels[path] != "amber"]))
    conformal = scores[math.floor(0.1 * (len(scores) + 1)) - 1]
    assert conformal < model.threshold_value
    by_the_file = rcd_mm.calibrate(live, decisions, out=tmp_path / "other")
    rcd(*calibrate)
    for calibrated in (by_the_file, rcd_mm.load(live)):
        assert calibrated.threshold_value == pytest.approx(conformal, abs=1e-4)
        assert len(calibrated.calibration_scores) == len(scores)

    # Teaching takes the hard photos out of the sample, which then counts no more. The next model's does.
    save_decisions(decisions, {path: label for path, label in rejected.items() if label in ("amber", ARABIC)})
    rcd(*update)
    save_decisions(decisions, labels)
    assert "no fair sample" in refusal(*calibrate)
    save_decisions(decisions, labels | (later := serve_and_label(live, kept, rng)))
    assert f"These {len(sample)} photos are left out" in rcd(*calibrate).said
    assert len(rcd_mm.load(live).calibration_scores) == sum(path.parent.name == "sample" for path in later)
