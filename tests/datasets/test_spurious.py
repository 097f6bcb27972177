"""Attributes and the worst-group accuracy, Waterbirds, and the planted border."""

import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from rcd_mm.datasets import OpenSetFolders, OpenSetWaterbirds
from rcd_mm.datasets.base import samples_of
from rcd_mm.evaluation import WorstGroupAccuracy
from rcd_runtime.data.catalogue import Catalogue
from rcd_runtime.data.reading import read_data
from rcd_runtime.utils.errors import RCDError
from tests.apis.commands import csv_rows, rcd
from tests.bench.plans import bench
from tests.datasets.classic_files import write_waterbirds

# Each is a label, an attribute, the closest class and a count. No class or attribute alone is as bad as 1 on land.
ANSWERS = [(0, "land", 0, 5), (0, "water", 0, 1), (0, "Water", 1, 1), (1, "land", 1, 1), (1, "land", 0, 3)]
ANSWERS += [(1, "water", 1, 6), (1, "", 0, 1), (-1, "land", 0, 2)]
ROWS = [row for *row, count in ANSWERS for _ in range(count)]


def test_the_worst_group_is_of_one_class_and_one_attribute(tmp_path):
    lines = [
        f"{at},{'known' if label >= 0 else 'all'},{label},{closest},{at},{attribute}"
        for at, (label, attribute, closest) in enumerate(ROWS)
    ]
    (file := tmp_path / "predictions.csv").write_text("\n".join(["id,tier,label,closest,score,Attribute", *lines]))
    assert json.loads(rcd("metrics", file, "--json").out)["worst_group_acc"] == 0.25
    assert "Worst-group ACC 0.250" in rcd("metrics", file, "--resamples", 0).said
    metric = WorstGroupAccuracy()
    keys = ("gt_label", "attribute", "pred_label")
    metric.process(None, [dict(zip(keys, row, strict=True), pred_score=np.ones(2)) for row in ROWS])
    assert metric.evaluate(len(ROWS)) == {"osr/worst_group_acc": 0.25}


@pytest.mark.parametrize("column", ["Back ground", "group"])
def test_a_label_file_names_its_column_of_attributes_which_forms_no_near_duplicates(column, photos, tmp_path):
    rows = [f"{photos}/train/{name}/0.png,{name},{place}" for name, place in (("blue", "sea"), ("red", "sand"))]
    (file := tmp_path / "labels.csv").write_text("\n".join([f"path,label,{column}", *rows]))
    entries = read_data(file, f"attribute={column}").entries
    assert [(each.label, each.attribute, each.group) for each in entries] == [("blue", "sea", ""), ("red", "sand", "")]
    assert not any(each.attribute for each in read_data(file).entries)


def test_waterbirds_has_the_parts_classes_and_backgrounds_of_its_metadata(tmp_path):
    root, spurious = write_waterbirds(tmp_path), {"unknown": {"spurious": tmp_path / "placesbg"}}
    groups = [("landbird", "land", 0), ("landbird", "water", 1), ("waterbird", "land", 10), ("waterbird", "water", 11)]
    for part, numbers in {"train": {3, 4, 9, 10}, "holdout": {5, 6, 11, 12}, "test": {1, 2, 7, 8}}.items():
        samples = samples_of(OpenSetWaterbirds(tmp_path, part))
        assert {int(each.id.rpartition("/")[2].removesuffix(".png")) for each in samples} == numbers
        assert sorted((each.label_name, each.attribute, each.open().getpixel((0, 0))[0]) for each in samples) == groups
    assert OpenSetWaterbirds(root, "test", **spurious).describe()["tiers"] == {"known": 4, "spurious": 2}
    (root / "metadata.csv").write_text("img_filename,y,split,place\na.jpg,1,3,0\n")
    with pytest.raises(RCDError, match="line 2: split must be one of 0, 1, 2; got '3'"):
        OpenSetWaterbirds(root)


def test_the_border_follows_the_class_in_training_and_is_random_at_test():
    images, labels = [Image.new("RGB", (40, 28))] * 600, [*"abc"] * 200
    data = Catalogue.from_memory(train=(images, labels), test=(images, labels))
    loading = {"pipeline": [{"type": "mmpretrain.LoadPhoto"}], "planted_border": 0.85, "holdout": 0}
    for part, share in (("train", 0.85 + 0.15 / 3), ("test", 1 / 3)):
        counts = Counter()
        for sample in OpenSetFolders(data, part, **loading):
            pixels = sample["img"][..., ::-1]
            assert (pixels.shape, pixels[4, 14].sum(), pixels[5:-5, 5:-5].any()) == ((28, 28, 3), 160, False)
            # Three classes are red, green and blue.
            assert (pixels[0, 0].argmax() == sample["gt_label"]) == (sample["attribute"] == "own border")
            counts[sample["attribute"]] += 1
        assert counts["own border"] / 600 == pytest.approx(share, abs=0.05)
    bare, first, other = (
        {each.id for each in samples_of(OpenSetFolders(data, "test", **options))}
        for options in ({}, {"planted_border": 0.9}, {"planted_border": 0, "seed": 1})
    )
    assert first == other
    assert first.isdisjoint(bare)


def test_the_worst_group_reaches_the_results_the_log_and_the_tables_of_every_score(photos, tmp_path):
    options = {f"{part}_dataloader.dataset.planted_border": 0.95 for part in ("train", "test")}
    options |= {"test_evaluator": [{"type": "WorstGroupAccuracy"}], "log_level": "INFO"}
    plan = f"options = {options}\nscores = ['msp']\ntable = dict(metrics=['worst_group_acc'])"
    assert "Worst-group ACC" in bench(tmp_path, photos, plan).out
    run = tmp_path / "out" / "mine" / "seed0"
    known = [row for row in csv_rows(run / "predictions.csv") if row["tier"] == "known"]
    worst = min(
        np.mean([row["closest"] == label for row in known if (row["label"], row["attribute"]) == (label, attribute)])
        for label, attribute in {(row["label"], row["attribute"]) for row in known}
    )
    assert worst < json.loads((run / "metrics.json").read_bytes())["acc"]
    assert [float(row["worst_group_acc"]) for row in csv_rows(tmp_path / "out" / "table.csv")] == [worst] * 2
    assert f"osr/worst_group_acc: {worst:.4f}" in next(run.glob("*/*.log")).read_text(encoding="utf-8")
    assert f"| {100 * worst:.1f}" in (tmp_path / "out" / "table_for_paper.md").read_text("utf-8").replace("*", "")
