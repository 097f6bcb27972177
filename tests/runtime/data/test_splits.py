import unicodedata

import pytest

from rcd_mm.datasets import OpenSetFolders
from rcd_runtime.data.names import loose_key
from rcd_runtime.data.splits import PUBLISHED_SPLITS, read_split
from rcd_runtime.utils.errors import RCDError
from tests.runtime.data.layouts import column, write_folders

CLEAN = '{\n"known": ["Möwe", "7"],\n"unknown": {"hard": ["Sea_Gull"]}\n}\n'


@pytest.fixture
def apply_split(tmp_path):
    root = write_folders(tmp_path / "data", {"7": 1, "Möwe": 1, "Sea_Gull": 1})

    def apply(content):
        (tmp_path / "split.json").write_bytes(content.encode() if isinstance(content, str) else content)
        test = OpenSetFolders(root, "test", split=tmp_path / "split.json")
        return test.classes, column(test, "tier")

    return apply


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("Möwe", " MÖWE ").replace("Sea_Gull", "sea gull"),
        CLEAN.replace('"7"', "7"),
        CLEAN.replace('"known"', '"source": "me", "Known"'),
    ],
    ids=["clean", "BOM and CRLF", "UTF-16", "NFD", "case and spacing", "number", "other keys"],
)
def test_split_files_as_people_save_them(apply_split, content):
    assert apply_split(content) == (["Möwe", "7"], ["known", "known", "hard"])


@pytest.mark.parametrize("unknown", ["", ', "unknown": ["Sea_Gull"]', ', "unknown": {"all": ["Sea_Gull"]}'])
def test_unknown_classes_need_no_tiers(apply_split, unknown):
    assert apply_split(f'{{"known": ["Möwe", "7"]{unknown}}}') == (["Möwe", "7"], ["known", "known", "all"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace('"7"]', '"7",\n]'), "not valid JSON .*line [23] .*Check its commas"),
        (CLEAN.replace('"7"', "'7'"), "not valid JSON .*line 2 .*double quotes"),
        (CLEAN.replace('"7"],', '"7"]'), "not valid JSON .*line 3 "),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.replace('"7"', '"7", "7"'), "'7' twice"),
        (CLEAN.replace('"Sea_Gull"', '"7"'), """'7' twice, in "known" and in the unknown tier "hard\""""),
        (CLEAN.replace('"Sea_Gull"', '"möwe"'), "one class twice, as 'Möwe' and 'möwe'"),
        (CLEAN.replace("Sea_Gull", "Sea_Gul"), "'Sea_Gul'.*Did you mean 'Sea_Gull'"),
        (CLEAN.replace("unknown", "unkown"), "Did you mean 'unknown'"),
        (CLEAN.replace("hard", "Known"), "cannot be called 'Known'"),
        (CLEAN.replace('"hard"', '"all": [], "hard"'), "cannot be called 'all'"),
        (CLEAN.replace('"hard"', '"hard": [], "hard"'), "key 'hard' twice"),
        (CLEAN.replace('["Sea_Gull"]', '"Sea_Gull"'), "must be a list"),
        (CLEAN.replace('"7"', '"unknown"'), "never a class"),
        ('["Möwe", "7"]', "no known classes"),
        pytest.param("[" * 200_000, "nested more deeply", id="deep"),
    ],
)
def test_mistakes_are_named(apply_split, content, message):
    with pytest.raises(RCDError, match=message):
        apply_split(content)


def test_a_misspelt_published_split_gets_a_suggestion():
    with pytest.raises(RCDError, match="Did you mean 'cars_ssb'"):
        read_split("cars-ssb")


@pytest.mark.parametrize("name", PUBLISHED_SPLITS)
def test_loose_keys_keep_published_names_apart(name):
    names = list(read_split(name))
    assert len(set(map(loose_key, names))) == len(names)


@pytest.mark.parametrize("pair", ["猫 犬", "कल काल", "ไม่ ไม้", "C C#", "A+ A-", "1.5 15", "007 7", "🐈 🐕", "? !"])
def test_loose_keys_keep_other_names_apart(pair):
    first, second = pair.split()
    assert loose_key(first) != loose_key(second)
