import json
import re
from dataclasses import replace

import pytest

from rcd_mm.cli import main
from rcd_mm.evaluation.predictions import write_predictions
from tests.evaluation.simulated import shuffled, with_unsure, worked_example

EXPECTED = {
    "acc": 0.75,
    "accept_rate": 7 / 8,
    "auroc/all": 0.7125,
    "oscr/all": 0.5375,
    "fpr95/all": 0.8,
    "aupr_in/all": 67 / 84,
    "aupr_out/all": 103 / 165,
    "aurc/all": 0.395466072,
    "macro_f1/all": 0.534523810,
    "reject_rate/all": 0.4,
}


@pytest.fixture
def rcd_metrics(tmp_path, capsys):
    """Runs the command on the worked example, with 4.5 taken from each score and the file's text changed by `edit`."""

    def run(*options, edit=str, **columns):
        path, example = tmp_path / "predictions.csv", worked_example()
        write_predictions(path, replace(example, **{"scores": example.scores - 4.5} | columns))
        path.write_bytes(edit(path.read_text()).encode())
        status = main(["metrics", str(path), *map(str, options)])
        return status, *capsys.readouterr()

    return run


def semicolons(text):
    return text.replace(",", ";")


SAVED_FORMS = {
    "clean": str,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": semicolons,
    "decimal commas": lambda text: semicolons(text).replace(".5", ",5"),
    "quoted decimal commas": lambda text: re.sub(r"(-?\d)\.5", r'"\1,5"', text),
    "tabs": lambda text: text.replace(",", "\t"),
    "upper case": str.upper,
    "mixed case of tiers": lambda text: text.replace("known", "Known", 3),
    "a full stop after a tier": lambda text: text.replace("known", "known.", 1),
    "wide letters": lambda text: text.replace("known", "\N{FULLWIDTH LATIN SMALL LETTER K}nown", 1),
    "accents in two forms": lambda text: text.replace("gull", "mo\u0308we", 1).replace("gull", "möwe"),
    "empty rows": lambda text: text.replace("\n", "\n,,,,\n\n"),
    "title": lambda text: "Results of May,,,,\n\n" + text,
    "trailing columns": lambda text: text.replace("\n", ",,\n"),
    "spaces": lambda text: text.replace(",", " , "),
    "exponents": lambda text: text.replace(".5", ".50E+00"),
    "typeset minus": lambda text: text.replace("-", "\N{MINUS SIGN}"),
    "unlabelled unknown images": lambda text: text.replace("owl", ""),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_file_gives_the_worked_example(rcd_metrics, form):
    status, out, err = rcd_metrics("--json", "--threshold", -0.5, edit=SAVED_FORMS[form])
    assert (status, err) == (0, "")
    assert json.loads(out) == pytest.approx(EXPECTED)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("score", "confidence"), "no column 'score'"),
        (lambda text: text.splitlines()[0], "a header and no predictions"),
        (lambda text: text.replace(".5", ",5"), "line 2: the row has 6 cells"),
        (lambda text: semicolons(text).replace("4.5", "4,500"), "line 2: the comma in the score '4,500'"),
        (lambda text: semicolons(text).replace(".5", ",5", 1), "decimals or thousands"),
        (lambda text: text.replace("3.5", "#N/A", 1), "line 3: the score '#N/A'"),
        (lambda text: text.replace("4.5", "inf"), "line 2: the score 'inf'"),
        (lambda text: text.replace("known", "", 1), "line 2: the 'tier' cell is empty"),
        (lambda text: text + text.splitlines()[1], "line 15: the image '00.jpg' is already on line 2"),
        (lambda text: text.replace("known", "seen"), "no row with the tier 'known'"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(rcd_metrics, edit, message):
    status, out, err = rcd_metrics("--json", edit=edit)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("columns", "notice"),
    [
        ({"scores": -worked_example().scores}, "negate them"),
        ({"tiers": ["knwon"] + ["known"] * 7 + ["all"] * 5}, "the known class 'gull' has the tier 'knwon'"),
        ({"closest": ["0"] * 13}, "`closest` never equals `label`"),
        ({"closest": ["Gull"] * 13}, "'gull' and 'Gull' count as two classes"),
        ({"closest": ["gull"] * 8 + [""] * 5}, "macro-F1 is left out"),
    ],
)
def test_columns_that_seem_to_mean_something_else_get_a_notice(rcd_metrics, columns, notice):
    status, _, err = rcd_metrics("--json", "--threshold", 0, **columns)
    assert status == 0
    assert notice in err


def test_the_verdicts_of_a_file_count_unless_a_threshold_replaces_them(rcd_metrics):
    verdicts = with_unsure(worked_example(), 5, {0, 8}).verdicts
    metrics = json.loads(rcd_metrics("--json", verdicts=verdicts, edit=str.upper)[1])
    assert [metrics[key] for key in ("accept_rate", "unsure_rate", "unsure_rate/all")] == [5 / 8, 1 / 8, 1 / 5]
    _, out, err = rcd_metrics("--json", "--threshold", -0.5, verdicts=verdicts)
    assert json.loads(out) == pytest.approx(EXPECTED)
    assert "no image counts as unsure" in err


def test_a_column_of_other_verdicts_is_not_used(rcd_metrics):
    status, out, err = rcd_metrics("--json", verdicts=["known", "correct"] * 6 + ["known"])
    assert (status, "accept_rate" in json.loads(out)) == (0, False)
    assert "line 3: the verdict 'correct'" in err


@pytest.mark.parametrize("options", [("--threshold", "nan"), ("--resamples", -1)])
def test_a_bad_option_is_named(rcd_metrics, options):
    status, _, err = rcd_metrics(*options)
    assert status == 2
    assert options[0] in err


def test_the_table_has_intervals_and_tests(rcd_metrics, tmp_path):
    write_predictions(tmp_path / "other.csv", worked_example(second_method=True))
    _, out, _ = rcd_metrics("--resamples", 50, "--against", tmp_path / "other.csv")
    assert re.search(r"AUROC +0\.71[23] +0\.416 to 1\.000", out)
    assert re.search(r"FPR@95 +0\.800 +0\.\d+ to 1\.000", out)
    assert re.search(r"AUROC +-0\.08[78] +-0\.394 to \+0\.219 +1\.000 +within noise", out)


def test_two_files_are_paired_by_id(rcd_metrics, tmp_path):
    write_predictions(tmp_path / "other.csv", shuffled(worked_example(second_method=True)))
    figures = json.loads(rcd_metrics("--json", "--against", tmp_path / "other.csv")[1])
    assert (figures["difference/auroc/all"], figures["p_holm/auroc/all"]) == pytest.approx((-0.0875, 1))
