"""Which class is worst, and which photos."""

import html
import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.review_browser import CHROMIUM, chromium
from rcd_mm.evaluation.classes import class_results
from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.osr.thresholds import Threshold
from rcd_mm.report import mistakes, plots
from rcd_mm.report.page import write_report
from rcd_runtime.images.decoding import Box, Crop
from tests.evaluation.simulated import make_run, simulate
from tests.report.test_report import Page

# The true class, the closest class, the verdict and the number of such images.
ANSWERS = [
    ("gull", "gull", "known", 9),
    ("gull", "tern", "known", 1),
    ("tern", "tern", "known", 4),
    ("tern", "gull", "known", 3),
    ("tern", "gull", "unknown", 2),
    ("tern", "tern", "unsure", 1),
    ("crow", "gull", "known", 39),
    ("crow", "gull", "unsure", 11),
    ("crow", "gull", "unknown", 50),
    ("skua", "tern", "known", 93),
    ("skua", "gull", "unknown", 7),
]
KNOWN = ("gull", "tern")


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "scores_plot", lambda run: None)


@pytest.fixture
def answers():
    """Every score reaches the threshold, so only a reader of the verdicts counts these rightly."""
    labels, closest, verdicts = map(list, zip(*(each[:3] for each in ANSWERS for _ in range(each[3])), strict=True))
    tiers = ["known" if label in KNOWN else "all" for label in labels]
    ids = [f"{label}/{row}.png" for row, label in enumerate(labels)]
    return Predictions(ids, tiers, labels, closest, np.arange(len(ids)), verdicts)


def report_of(folder, predictions, classes=KNOWN, **record):
    run = make_run(folder, predictions, classes=classes, **{"threshold": Threshold(0, "paper", 0.9, 20)} | record)
    write_report([run], folder / "report.html")
    return run, folder / "report.html"


def test_each_class_has_its_row_and_the_worst_comes_first(answers, tmp_path):
    run, path = report_of(tmp_path, answers)
    text = " ".join(Page(path).text.split())
    assert "worst known class is 'tern': 6 of its 10 images do not get their class (60%)" in text
    assert "worst unknown class is 'skua': 93 of its 100 images get a class (93%)" in text
    rows = re.findall(r'<tr><th scope="row">((?:(?!</tr>).)*"bar".*?)</tr>', path.read_text(), re.DOTALL)
    assert [" ".join(html.unescape(re.sub("<.*?>", "", row.replace("<td>", " "))).split()) for row in rows] == [
        "tern 60% (6 of 10) 3 2 1 gull (3)",  # Wrong, rejected and unsure.
        "gull 10% (1 of 10) 1 0 0 tern (1)",
        "skua 93% (93 of 100) 7 0 tern (93)",  # Rejected and unsure.
        "crow 39% (39 of 100) 50 11 gull (39)",
    ]
    assert [int(Path(each.path).stem) for each in run.class_examples[:8]] == [16, 15, 14, 17, 18, 19, 9, 212]


def test_the_lists_hold_every_file_that_fails_and_no_other(answers, tmp_path):
    lists = re.findall(r'<table class="files">(.*?)</table>', report_of(tmp_path, answers)[1].read_text(), re.DOTALL)
    accepted, wrong, rejected, unsure = (list(map(int, re.findall(r"(\d+)\.png", each))) for each in lists)
    assert accepted == [*range(212, 119, -1), *range(58, 19, -1)]
    assert (wrong, rejected, unsure) == ([16, 15, 14, 9], [17, 18], [19])


def test_the_picture_of_a_box_shows_that_box(tmp_path):
    pixels = np.zeros((40, 80, 3), np.uint8)
    pixels[:, :40, 0] = pixels[:, 40:, 2] = 255
    Image.fromarray(pixels).save(photo := tmp_path / "both.png")
    boxes = [Crop(photo, Box(0, 0, 40, 40)), Crop(photo, Box(20, 0, 40, 20, (40, 20)))]
    swapped = Predictions(["0", "1"], ["known"] * 2, ["gull", "tern"], ["tern", "gull"], np.array([1, 2]))
    write_report([make_run(tmp_path / "run", swapped, image_paths=boxes)], tmp_path / "report.html")
    pictures = dict(Page(tmp_path / "report.html").pictures("image/jpeg"))
    colours = {label: np.mean(Image.open(io.BytesIO(jpeg)), axis=(0, 1)) for label, jpeg in pictures.items()}
    assert colours["gull"] == pytest.approx([255, 0, 0], abs=10)
    assert colours["tern"] == pytest.approx([0, 0, 255], abs=10)


def test_without_a_threshold_the_scores_order_the_unknown_classes(answers, tmp_path):
    answers = replace(answers, verdicts=None, scores=-answers.scores)
    known, unknown = class_results(answers)
    assert [(each.name, each.failure_rate) for each in known] == [("tern", 0.5), ("gull", 0.1)]
    assert [each.name for each in unknown] == ["crow", "skua"]
    text = " ".join(Page(report_of(tmp_path, answers, threshold=None)[1]).text.split())
    assert "crow -69.5 (100 images)" in text
    assert "worst unknown class" not in text


def test_the_matrix_adds_up_only_the_best_unknown_classes(answers, monkeypatch):
    monkeypatch.setattr(mistakes, "MOST_CLASSES", 1)
    *_, worst, others = mistakes.confusion_matrix(answers, KNOWN).rows
    assert (worst[:2], others[:2]) == (("unknown: skua", [0, 93, 0, 7]), ("other unknown classes", [39, 0, 11, 50]))


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium or google-chrome on the PATH")
def test_a_thousand_classes_fit_a_phone_and_a_count_opens_its_files(tmp_path):
    classes = [f"a_long_name_of_class_{number}" for number in range(1000)]
    run, path = report_of(tmp_path, simulate(known=2000, classes=classes), classes)
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 380, "height": 800}, color_scheme="dark")
        page.goto(path.as_uri())
        names = page.locator(".classes tbody th")
        shown = names.evaluate_all("cells => cells.filter(cell => cell.checkVisibility()).length")
        assert (names.count(), shown) == (1003, 13)
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 25, 31)"
        page.locator(".classes a").first.click()
        files = page.locator(":target td:first-child")
        assert files.first.is_visible()
        labels = dict(zip(run.predictions.ids, run.predictions.labels, strict=True))
        assert {labels[name] for name in files.all_inner_texts()} == {names.first.inner_text()}
