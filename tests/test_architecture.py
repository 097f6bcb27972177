"""The page on the architecture names code that exists, and its walk is the one that a photo takes."""

import re
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

from rcd_mm.cli import main
from tests.apis.commands import TINY

PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
PLACE = r"`([\w.]+)` in\s+`([\w/]+)\.py`"


def defined_at(name, file):
    module = import_module(file.removesuffix("/__init__").replace("/", "."))
    value = reduce(getattr, name.split("."), module)
    assert value.__module__ == module.__name__, name
    return value


def test_each_name_is_defined_where_the_page_says():
    places = re.findall(PLACE, PAGE)
    assert len(places) > 30
    assert all(defined_at(*place) for place in places)


def test_a_photo_takes_the_steps_of_the_walk_in_their_order(photos, tmp_path, monkeypatch):
    walk = PAGE.partition("## One photo")[2].partition("\n##")[0]
    steps = [defined_at(*place) for place in re.findall(rf"^\d+\. {PLACE}", walk, re.MULTILINE)]
    code = [(step.__init__ if isinstance(step, type) else step).__code__ for step in steps]
    assert len(code) == 19
    # Images are prepared in threads, which a profile function does not see.
    monkeypatch.setattr("rcd_runtime.images.batches.prefetched", lambda work, items, ahead: map(work, items))

    def take_step(frame, event, _):
        if event == "call" and code and frame.f_code is code[0]:
            code.pop(0)

    sys.setprofile(take_step)
    try:
        assert main(["fit", str(photos / "train"), "--out", str(tmp_path), *map(str, TINY)]) == 0
        assert main(["predict", str(tmp_path), str(photos / "train" / "red" / "1.png")]) == 0
    finally:
        sys.setprofile(None)
    assert code == []
