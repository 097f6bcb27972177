"""Photos and label files as people have them, from `fit` to `predict`. tests/datasets has each form at the loader."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import rcd_mm
from tests.apis.commands import QUICK, csv_rows, predicted, rcd
from tests.interop.stock import shipped_weights
from tests.runtime.data.layouts import write_image, write_lines, write_png_header
from tests.tiny import KNOWN, photo, write_class

NAMES = ("007", "=SUM(A1)", "NA")


def save_sideways(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path.with_suffix(".png"), exif=exif)


LOSSLESS = (
    save_sideways,
    lambda image, path: image.convert("CMYK").save(path.with_suffix(".TIF")),
    lambda image, path: image.convert("RGBA").save(path.with_suffix(".jpg"), "PNG"),
    lambda image, path: image.save(path.with_suffix(".webp"), lossless=True),
    lambda image, path: image.save(path, "BMP"),
)


def test_an_untidy_folder_gives_the_model_of_a_clean_one(tmp_path):
    rng, clean, untidy = np.random.default_rng(0), tmp_path / "clean", tmp_path / "мои фото"
    for name in ("blue", "red"):
        for part, other_name, images in (("train", "Train", 15), ("val", "validation", 10)):
            write_class(clean / part / name, KNOWN[name], images, rng)
            (inner := untidy / other_name / name / "夏 2024").mkdir(parents=True)
            for number in range(images):
                LOSSLESS[number % 5](Image.open(clean / part / name / f"{number}.png"), inner / str(number))
    for litter in (
        "__MACOSX/Train/red/._0.png",
        "Train/.ipynb_checkpoints/a.png",
        "Train/red/.ipynb_checkpoints/a.png",
    ):
        write_image(untidy / litter)
    write_lines(untidy / "Train/red/.DS_Store", ["text"])
    (untidy / "Train/blue").rename(tmp_path / "elsewhere")
    (untidy / "Train/blue").symlink_to(tmp_path / "elsewhere")

    for data in (clean, untidy):
        assert rcd("fit", data, "--out", tmp_path / f"{data.name} model", *QUICK).err == ""
    expected, model = (tmp_path / f"{data.name} model" for data in (clean, untidy))
    assert rcd_mm.load(model).threshold.value == pytest.approx(rcd_mm.load(expected).threshold.value, abs=1e-5)
    torch.testing.assert_close(shipped_weights(model), shipped_weights(expected), atol=1e-4, rtol=1e-4)
    rows = predicted(model, untidy)
    assert [row["closest"] for row in rows] == 15 * ["blue"] + 15 * ["red"] + 10 * ["blue"] + 10 * ["red"]
    assert sorted(rows[0]["candidates"]) == ["blue", "red"]


def test_lossy_palette_grey_and_deep_files_get_the_answer_of_their_clean_twin(fitted, tmp_path):
    red = photo(KNOWN["red"], np.random.default_rng(0), (96, 80))
    grey, model = red.convert("L"), rcd_mm.load(fitted)
    twins = {
        "IMG_1.HEIC": (red, red),
        "a.avif": (red, red),
        "cmyk.JPG": (red.convert("CMYK"), red),
        "palette.png": (red.quantize(), red),
        "grey.png": (grey, grey.convert("RGB")),
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey.convert("RGB")),
    }
    for name, (image, _) in twins.items():
        image.save(tmp_path / name, quality=95)
    rows = predicted(fitted, *(tmp_path / name for name in twins))
    for row, expected in zip(rows, model.predict(twin for _, twin in twins.values()), strict=True):
        assert (row["closest"], row["score"]) == (expected.closest, pytest.approx(expected.score, rel=0.05))


def test_an_excel_csv_keeps_its_class_names_as_text_to_the_last_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, lines = np.random.default_rng(0), ["Path;Label;Part"]
    for name, (folder, colour) in zip(NAMES, KNOWN.items(), strict=True):
        write_class(tmp_path / f"={folder}", colour, 12, rng)
        lines += [f"={folder}\\{number}.png;{name};{'Train' if number else 'Test'}" for number in range(12)]
    (tmp_path / "labels.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    rcd("fit", "labels.csv", "--out", "model", *QUICK)
    assert tuple(rcd_mm.load("model").classes) == NAMES

    rcd("predict", "model", "=green/0.png", "--out", "answers.csv")
    rcd("evaluate", "model", "labels.csv", "--out", "results")
    (answer,), as_text = csv_rows("answers.csv"), ["007", "'=SUM(A1)", "NA"]
    assert (answer["path"], answer["closest"], answer["candidates"][:9]) == ("'=green/0.png", as_text[1], as_text[1])
    assert [row["closest"] for row in csv_rows("results/predictions.csv")] == as_text
    assert [row["class"] for row in csv_rows("results/per_class.csv")] == as_text


def test_an_image_past_the_limit_is_one_row_with_the_limit(fitted, photos, tmp_path):
    huge, sound = predicted(fitted, write_png_header(tmp_path / "a.png", 60_000), photos / "test/red/0.png", status=1)
    assert "250 megapixels" in huge["error"]
    assert sound["closest"] == "red"
