"""Each limit is stated in the manual and refuses what is past it. benchmarks/limits.py also times these refusals."""

import os
import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from benchmarks.limits import cases, run
from rcd_mm.bench.plan import read_plan
from rcd_runtime.data.catalogue import class_name
from rcd_runtime.data.reading import read_data
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError
from tests.apis.commands import refusal
from tests.runtime.data.layouts import write_folders

LIMITS = [each for each in vars(limits).values() if isinstance(each, limits.FileLimit | limits.NumberLimit)]


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
    for limit in LIMITS:
        value = limit if isinstance(limit, limits.FileLimit) or limit.least else f"{limit.most:,}"
        assert re.search(rf"^\| (The )?{re.escape(limit.what)}[^|]*\| {value}\b", page, re.I | re.M), limit.what


def test_an_input_past_each_limit_is_refused_in_one_short_line(tmp_path):
    listed = list(cases(tmp_path))
    assert all(any(limit.what in case.cause for case in listed) for limit in LIMITS)
    for case in listed:
        status, printed = run(*case.command)
        [line] = [line for line in printed.splitlines() if "Error: " in line]
        # One unreadable photo is one bad row.
        assert (status, case.cause in line) == (1 if case.title == "An image" else 2, True), (case.title, line)
        assert len(line) < 500


@pytest.mark.parametrize("name", ["\u200b", "\u3164 \u200d"])
def test_an_invisible_class_is_refused_as_a_folder_and_as_a_label(name, tmp_path):
    (photo := tmp_path / "photos" / name / "0.png").parent.mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(photo)
    (tmp_path / "labels.csv").write_text(f"path,label\n{photo},{name}\n", encoding="utf-8")
    for data in ("photos", "labels.csv"):
        with pytest.raises(RCDError, match="a name that can be seen"):
            read_data(tmp_path / data)
    vowel_sign, private_use = "\u0e31", "\uf8ff"
    assert (class_name(vowel_sign), class_name(private_use)) == (vowel_sign, private_use)


def test_what_is_at_a_limit_is_taken(tmp_path, monkeypatch):
    assert class_name("x" * 255) == "x" * 255
    monkeypatch.setattr(limits, "RUNS", limits.NumberLimit("runs", 0, 12))
    groups = "groups = [dict(methods=['plain', 'rcd'], grid=dict(a=[1, 2])), dict(data=dict(x='x', y='y'))]"
    (plan := tmp_path / "plan.py").write_text(f"configs = 'resnet18_folders'\nseeds = [0, 1]\n{groups}")
    assert len(read_plan(plan)) == 12
    plan.write_text(plan.read_text().replace("y='y'", "y='y', z='z'"))
    with pytest.raises(RCDError, match="got 14"):
        read_plan(plan)

    monkeypatch.setattr(limits, "CLASSES", limits.NumberLimit("classes", 0, 2))
    assert read_data(write_folders(tmp_path / "data", {"a": 1, "b": 1})).class_names() == ["a", "b"]
    with pytest.raises(RCDError, match="got 3"):
        read_data(write_folders(tmp_path / "data", {"c": 1}))


def test_a_pipe_is_read_only_up_to_the_limit():
    reader, writer = os.pipe()
    os.write(writer, b"12345")
    # The writer stays open, so reading to the end would never return.
    with open(reader, "rb"), open(writer, "wb"), pytest.raises(RCDError, match="larger than the limit"):
        limits.FileLimit("a test", 4).read(f"/dev/fd/{reader}")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_memory_is_one_line_with_the_options_that_help(photos, monkeypatch, allocate):
    monkeypatch.setattr("rcd_runtime.cli.predict.load", lambda *_: allocate())
    assert "computer ran out of memory. Use a lower --batch-size" in refusal("predict", "model", photos)
