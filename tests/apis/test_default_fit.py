"""`rcd fit` with no method: the kernel head on the whole picture, with evidence from every photo."""

import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.kernel_ridge import KernelRidge
from torch.optim.optimizer import register_optimizer_step_post_hook

import rcd_mm
from rcd_mm.apis.configs import load_config, set_data, set_pipelines
from rcd_mm.apis.runs import train
from rcd_mm.features.stored import blanks_and_noise
from rcd_mm.osr.audit.near_duplicates import DEFAULT_RULE
from tests.apis.commands import QUICK, TINY, csv_rows, predicted, rcd, refusal
from tests.runtime.data.layouts import write_folders
from tests.tiny import KNOWN, UNKNOWN, photo, tiny_config, without_near_duplicates, write_class


def write_colours(root, images=40, colours=KNOWN, seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        write_class(root / name, colour, images, rng)
    return root


def fit(data, out, *options):
    return rcd("fit", data, "--out", out, *TINY, *options)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="module")
def default(colours, tmp_path_factory):
    """The model's folder, and what `fit` said."""
    folder = tmp_path_factory.mktemp("default")
    return folder, fit(colours, folder).said


def test_the_saved_model_is_scikit_learns_kernel_ridge_on_all_photos(default, photos):
    model, stored = rcd_mm.load(default[0]), load_file(default[0] / "features.safetensors")
    assert (stored["labels"] >= 0).sum() == model.threshold.images == 120
    # With random weights a blank image passes for a colour, so the head has learnt the blanks as negatives.
    units = torch.nn.functional.normalize(torch.cat([stored["vectors"], stored["blank_vectors"]]).double()).numpy()
    known = units[:120]
    width = (1 - known @ known.T)[~np.eye(len(known), dtype=bool)].mean()
    targets = np.zeros((len(units), 3))
    targets[range(120), stored["labels"]] = 1
    reference = KernelRidge(alpha=0.03, kernel="rbf", gamma=1 / (2 * width)).fit(units, targets)

    vectors = model.embed(sorted(photos.glob("test/*/*.png")))
    logits = model.classifier.infer(torch.from_numpy(vectors)).logits
    expected = reference.predict(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    assert logits.numpy() == pytest.approx(expected, abs=2e-3)


def test_it_says_how_good_it_is_and_that_its_threshold_is_no_exact_guarantee(default):
    folder, said = default
    assert "Expect the right class for 100% of new photos like yours (95% interval" in said
    assert "an estimate and no exact guarantee" in said
    stored = " ".join((folder / "assessment.txt").read_text().split())
    assert stored in said.replace(str(folder), "MODEL")
    assert json.loads((folder / "assessment.json").read_text())["accuracy"] == rcd_mm.load(folder).assessment.accuracy


def test_prediction_needs_only_two_of_its_files(default, photos, tmp_path):
    for name in ("model.json", "model.safetensors"):
        shutil.copy(default[0] / name, tmp_path)
    assert predicted(tmp_path, photos / "test") == predicted(default[0], photos / "test")


@pytest.mark.parametrize(
    ("options", "score"),
    [
        (("--seed", 3, "--resume"), "head"),
        (("--score", "head"), "head"),
        (("--score", "knn", "--resume"), "knn"),
        (("--cfg-options", "model.head.noise=0.1"), "head"),
    ],
)
@without_near_duplicates()
def test_other_options_apply_to_the_default_method(options, score, tmp_path):
    fit(write_colours(tmp_path / "photos", 8), tmp_path / "model", *options)
    model = rcd_mm.load(tmp_path / "model")
    assert (model.description.record["method"]["name"], model.classifier.decision.score.name) == ("kernel", score)
    assert model.threshold.images == 24


@pytest.mark.parametrize(
    "options",
    [("--epochs", 1), ("--cfg-options", "train_dataloader.num_workers=0"), ("--cfg-options", "model.head.loss.x=1")],
)
def test_an_option_of_a_training_is_refused_with_the_remedy(options, colours, tmp_path):
    error = refusal("fit", colours, "--out", tmp_path, *TINY, *options)
    assert "cannot apply" in error
    assert "--finetune or with a --method" in error


def test_a_val_folder_and_new_photos_each_give_the_exact_guarantee(default, colours, tmp_path):
    shutil.copytree(colours, tmp_path / "data" / "train")
    site = write_colours(tmp_path / "data" / "val", 7, seed=1)
    assert "resemble the 21 held-out ones: an exact guarantee" in fit(tmp_path / "data", tmp_path / "model").said
    assert "an exact guarantee" in rcd("calibrate", default[0], site, "--out", tmp_path / "site").said
    lowest = min(row["score"] for row in predicted(default[0], site))
    for name in ("model", "site"):
        assert rcd_mm.load(tmp_path / name).threshold.value == pytest.approx(lowest, abs=1e-3)


def test_the_estimator_and_the_kernel_method_of_train_give_the_same_model(default, colours, photos, tmp_path):
    model, asked = rcd_mm.load(default[0]), sorted(photos.glob("test/*/*.png"))
    expected, paths = model.predict(asked), sorted(colours.glob("*/*.png"))
    estimator = rcd_mm.KernelClassifier().fit(
        model.embed(paths),
        [path.parent.name for path in paths],
        blanks=model.embed(s.source for s in blanks_and_noise()),
    )
    assert estimator.threshold_ == pytest.approx(model.threshold.value, abs=1e-4)
    assert estimator.predict(model.embed(asked)).tolist() == [each.prediction or "unknown" for each in expected]

    cfg = load_config("kernel/dinov2_folders")
    cfg.model.update({key: model.description.model[key] for key in ("backbone", "data_preprocessor")})
    cfg.model.backbone.pretrained, cfg.work_dir, cfg.train_dataloader.dataset.holdout = False, str(tmp_path), 0
    set_pipelines(cfg, model.description.pipeline, model.description.pipeline)
    set_data(cfg, colours)
    cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
    train(cfg, quiet=True)
    again = rcd_mm.load(tmp_path)
    assert [each.score for each in again.predict(asked)] == pytest.approx([each.score for each in expected], abs=1e-5)
    assert again.threshold.value == pytest.approx(model.threshold.value, abs=1e-5)


def test_the_kernel_method_takes_options_of_its_model_and_refuses_those_of_a_training(colours, tmp_path):
    kernel = ("--method", "kernel", "--cfg-options")
    fit(colours, tmp_path, *kernel, "model.head.noise=0.5")
    assert rcd_mm.load(tmp_path).classifier.head.prior_variance == 1.5
    assert "noise" in refusal("fit", colours, "--out", tmp_path, *TINY, "--resume")
    error = refusal("fit", colours, "--out", tmp_path, "--overwrite", *TINY, *kernel, "optim_wrapper.optimizer.lr=1")
    assert "'optim_wrapper.optimizer.lr' cannot apply" in error


def test_train_runs_the_kernel_method_on_a_recipe_and_keeps_its_hold_out(photos, tmp_path):
    train(tiny_config(photos, tmp_path, "kernel"), quiet=True)
    assert json.loads((tmp_path / "metrics.json").read_text())["acc"] == 1
    threshold = rcd_mm.load(tmp_path).threshold
    assert (threshold.images, threshold.exact) == (24, True)


def test_another_score_is_fitted_in_folds_for_want_of_held_out_photos(default, colours, photos, tmp_path):
    rcd("calibrate", default[0], colours, "--score", "knn", "--out", tmp_path)
    model = rcd_mm.load(tmp_path)
    assert (model.threshold.images, model.threshold.exact) == (120, False)
    # A photo among its own neighbours would set a threshold that new photos fail.
    fresh = [photo(colour, rng) for rng in [np.random.default_rng(5)] for colour in [*KNOWN.values()] * 40]
    assert np.mean([each.known for each in model.predict(fresh)]) >= 0.88
    assert not any(each.known for each in model.predict(photos.glob("test/grey/*")))


@pytest.mark.parametrize("method", [(), QUICK], ids=["kernel", "network"])
def test_the_whole_picture_is_seen_unless_a_crop_is_asked_for(method, tmp_path):
    """The classes differ only at the left end of a wide picture."""
    rng = np.random.default_rng(0)
    for name, colour in KNOWN.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(25):
            wide = photo(UNKNOWN["grey"], rng, (160, 40))
            wide.paste(photo(colour, rng, (50, 40)))
            wide.save(tmp_path / "photos" / name / f"{number}.png")
    fit(tmp_path / "photos", tmp_path / "whole", *method)
    said = fit(tmp_path / "photos", tmp_path / "crop", *method, "--resize", "crop").said
    assert rcd_mm.load(tmp_path / "whole").assessment.accuracy > 0.9
    assert rcd_mm.load(tmp_path / "crop").assessment.accuracy < 0.6
    assert "This model is poor: it often names the wrong class" in said
    assert "rcd compare" in said
    assert "rcd export" not in said


@without_near_duplicates()
def test_an_outlier_is_named_and_left_out_and_a_wrong_label_is_ranked(colours, tmp_path, monkeypatch):
    # A class of these photos has too few groups for clear outliers, and random weights find little strange.
    monkeypatch.setattr("rcd_mm.osr.audit.findings.LEAST_GROUPS", 2)
    monkeypatch.setattr("rcd_mm.osr.audit.findings.CLEAR_OUTLIER_SCORE", 0.3)
    data, rng = shutil.copytree(colours, tmp_path / "photos"), np.random.default_rng(1)
    Image.fromarray(rng.integers(2, size=(32, 32), dtype=np.uint8) * 255).save(data / "red" / "stray.png")
    photo(KNOWN["blue"], rng).save(data / "green" / "wrong.png")
    said = fit(data, tmp_path / "model").said
    assert "plainly belong to no class (1): 'red/stray.png'" in said
    assert "The worst: 'green/wrong.png' looks like 'blue'" in said
    rows = {row.pop("path"): tuple(row.values())[:3] for row in csv_rows(tmp_path / "model" / "audit.csv")}
    assert rows[str(data / "red" / "stray.png")] == ("red", "stray", "unknown")
    assert rows[str(data / "green" / "wrong.png")] == ("green", "wrong_label", "blue")
    assert "trained on 121 images" in said
    total, rest = re.search(r"The rest of the data's (\d+) images: ([^.]*)", said).groups()
    assert "1 left out as outliers" in rest
    assert 121 + sum(map(int, re.findall(r"\d+", rest))) == int(total)
    assert "trained on 122 images" in fit(data, tmp_path / "all", "--keep-all").said

    # Whoever reads the warning may delete the photo while a network still trains.
    with register_optimizer_step_post_hook(lambda *_: (data / "red" / "stray.png").unlink(missing_ok=True)):
        fit(data, tmp_path / "network", "--method", "plain", "--epochs", 1)
    assert not (data / "red" / "stray.png").exists()
    assert str(data / "red" / "stray.png") in [row["path"] for row in csv_rows(tmp_path / "network" / "audit.csv")]
    assert len(rcd_mm.load(tmp_path / "network").classifier.provenance.stray_images) == 1


@pytest.mark.parametrize("place", ["option", "folder"])
def test_photos_of_no_class_teach_what_to_reject(place, default, colours, tmp_path):
    data, pale_red = shutil.copytree(colours, tmp_path / "photos" / "train"), (205, 75, 65)
    junk = data / "unknown" if place == "folder" else tmp_path / "junk"
    write_class(junk, pale_red, 40, np.random.default_rng(1))
    fit(data.parent, tmp_path / "model", *(("--background", junk) if place == "option" else ()))
    more_junk = [photo(pale_red, rng) for rng in [np.random.default_rng(2)] * 40]
    before, after = (
        sum(each.known for each in rcd_mm.load(folder).predict(more_junk))
        for folder in (default[0], tmp_path / "model")
    )
    assert after <= before - 8
    assert rcd_mm.load(tmp_path / "model").classes == list(KNOWN)


def test_a_method_that_cannot_use_photos_of_no_class_says_so(photos, tmp_path):
    assert "cannot learn from photos of no class" in fit(photos, tmp_path, *QUICK).said


def test_blank_and_noise_images_are_rejected(default):
    rng = np.random.default_rng(3)
    images = [np.full((60, 80, 3), level, np.uint8) for level in (3, 100, 250)]
    images += [rng.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (32, 200)]
    assert [each.verdict for each in rcd_mm.load(default[0]).predict(images)] == ["unknown"] * 5


def test_one_photo_a_class_works_with_a_plain_warning(photos, tmp_path):
    said = fit(write_colours(tmp_path / "photos", 1), tmp_path / "model").said
    assert "This model could not be measured, so do not rely on it yet." in said
    assert "accepts everything" in said
    assert {row["closest"] for row in predicted(tmp_path / "model", photos / "test" / "red")} == {"red"}


def test_the_kernel_method_refuses_to_train_a_backbone(tmp_path):
    data = write_folders(tmp_path / "photos", {"a": 3, "b": 3})
    assert "--score kernel" in refusal("fit", data, "--out", tmp_path / "m", *TINY, "--method", "kernel", "--finetune")


def test_a_network_holds_out_more_photos_where_whole_groups_leave_too_few_for_the_level(tmp_path):
    """A level of 0.95 needs 19. Fifths of 33, 33 and 36 photos come to that, but groups of three only to 18."""
    rng = np.random.default_rng(0)
    for (name, colour), groups in zip(KNOWN.items(), (11, 11, 12), strict=True):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(groups):
            pixels = np.array(photo(colour, rng, (32, 32)))
            for copy in range(3):
                pixels[0, 0, 0] ^= copy
                Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}_{copy}.png")
    with mock.patch.dict(vars(DEFAULT_RULE), closeness=1e-3, closeness_between=0):
        said = fit(tmp_path / "photos", tmp_path / "model", *QUICK, "--accept", 0.95).said
    assert "so 25% of the photos are" in said
    assert rcd_mm.load(tmp_path / "model").threshold.images == 27


def test_the_saved_weights_lift_a_rare_class_unless_the_balance_is_zero(tmp_path):
    data = write_colours(tmp_path / "photos", images=20)
    for path in sorted(min(data.iterdir()).iterdir())[4:]:
        path.unlink()
    fit(data, tmp_path / "lifted", "--method", "kernel")
    fit(data, tmp_path / "plain", "--method", "kernel", "--cfg-options", "model.head.balance=0")
    lifted, plain = (rcd_mm.load(tmp_path / name).classifier.head.weights for name in ("lifted", "plain"))
    # The gain of 4 photos among classes of 20 is the root of (1 + 20 / 4) / (1 + 20 / 20).
    torch.testing.assert_close(lifted, plain * torch.tensor([3**0.5, 1, 1]))
