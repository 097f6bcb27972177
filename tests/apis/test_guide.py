"""The guide's commands run as they are written, and the reference names every option."""

import argparse
import importlib
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import rcd_mm
from rcd_mm.osr.thresholds import accept_range, fit_threshold
from rcd_runtime.cli import commands
from rcd_runtime.utils.tabular import write_csv
from tests.apis.commands import TINY, csv_rows, rcd
from tests.test_docs import ROOT, code_blocks, page
from tests.tiny import KNOWN, UNKNOWN, photo


def write_pets(root):
    """The folders that the guide names, with a colour for each animal."""
    rng, pets = np.random.default_rng(0), dict(zip(("cat", "dog", "rabbit"), KNOWN.values(), strict=True))
    parts = {"photos/train": 35, "photos/test": 3, "site_photos": 7}
    folders = [(f"{part}/{name}", colour, images) for part, images in parts.items() for name, colour in pets.items()]
    folders += [("photos/test/fox", UNKNOWN["grey"], 3), ("street_photos", UNKNOWN["purple"], 3)]
    for folder, colour, images in folders:
        (root / folder).mkdir(parents=True)
        for number in range(images):
            photo(colour, rng).save(root / folder / f"{number}.jpg")


@pytest.mark.filterwarnings("ignore:The score")
@pytest.mark.onnx
def test_the_guide_runs_from_top_to_bottom(tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    write_pets(tmp_path)
    shutil.copytree("photos/test", "inbox")
    for _, command, *words in map(shlex.split, "".join(code_blocks("guide.md", "bash")).splitlines()):
        said = rcd(command, *words, *(TINY if command == "fit" else ())).said
        if command == "discover":
            rows = [(row["path"], row["group"], Path(row["path"]).parent.name) for row in csv_rows("groups.csv")]
            write_csv(Path("groups.csv"), ("path", "group", "label"), rows)
    assert said.count("unknown") >= 3
    assert len(list(Path("sorted/unknown").iterdir())) >= 3
    assert rcd_mm.load("model_2").classes == ["cat", "dog", "rabbit", "fox"]
    exec(code_blocks("guide.md", "python")[0], {})
    cat, fox = map(str.split, capsys.readouterr().out.splitlines())
    assert (cat[1], fox[0]) == ("cat", "unknown")


def test_the_guides_ranges_are_those_that_fit_prints():
    rows = re.findall(r"^\| ([\d,]+) \| (.+) \|$", page("guide.md"), re.MULTILINE)
    ranges = [accept_range(fit_threshold(range(int(images.replace(",", ""))), 0.95)) for images, _ in rows]
    assert [text for _, text in rows] == [f"{low:.1%} to {high:.1%}" for low, high in ranges] != []


@pytest.mark.parametrize("command", commands())
def test_the_reference_names_each_option_of_a_command(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(commands()[command].module).add_arguments(parser)
    manual = "".join(page(path.name) for path in ROOT.glob("docs/*.md"))
    rows = "".join(re.findall(rf"^\| `rcd {command} .*\n(?:\| \|.*\n)*", manual, re.MULTILINE))
    assert rows
    stated, offered = (set(re.findall(r"--[a-z-]+", text)) for text in (rows, parser.format_usage()))
    described_once = {"--device", "--columns"}
    assert stated - described_once == offered - described_once
