import dataclasses
import shlex
import shutil

import torch

import rcd_mm
from rcd_mm.fitting.advice import Adviser, advice_text, suspects_in
from rcd_mm.fitting.assessment import assess
from rcd_mm.osr.answers import Answers
from rcd_mm.osr.calibration import decide
from rcd_mm.osr.decision import CalibrationScores, CalibrationTargets
from rcd_mm.osr.scores.logits import HeadScore
from tests.apis.commands import TINY, rcd, refusal
from tests.apis.conftest import colours  # noqa: F401

NAMES = ["cat", "dog", "fox"]
CONFUSED = [[180, 20, 0], [30, 170, 0], [0, 0, 200]]


def adviser(table, max_error=None, **facts):
    """For a table of how many photos of each class (row) got each answer (column). Wrong answers are hesitant."""
    pairs = [(label, answer) for label, row in enumerate(table) for answer, n in enumerate(row) for _ in range(n)]
    labels, closest = torch.tensor(pairs).T
    rows = torch.arange(len(labels))
    logits = torch.eye(3)[closest] * (0.1 + (labels == closest) + rows / 1e4)[:, None]
    scores = CalibrationScores.from_answers(Answers.from_logits(torch.ones(len(rows)), logits), rows, labels, rows)
    decision = decide(HeadScore(), scores, CalibrationTargets(max_error=max_error), exact=False)
    return Adviser(NAMES, decision, assess(NAMES, decision), "my model", **facts)


def by_kind(one):
    return {step.kind: step for step in one.all_steps()}


def test_each_step_has_its_figure():
    steps = by_kind(adviser(CONFUSED, suspects=[0, 180, 181]))
    assert "from 91.7% to 100.0%" in steps["merge"].text
    assert "2 of its 50 errors" in steps["labels"].text
    assert "'dog': 30 of those 200" in steps["photos"].text
    assert "from 8.3% to " in steps["cap"].text
    assert steps["cap"].command == "rcd calibrate 'my model' --max-error 0.01"


def test_the_evidence_ranks_the_steps():
    def first(table, **facts):
        steps = adviser(table, max_error=0.1, has_negatives=True, tried_backbones=True, **facts).best_steps()
        return steps[0].kind

    scattered = [[188, 6, 6], [6, 188, 6], [6, 6, 188]]
    assert first([[187, 13, 0], [0, 200, 0], [0, 0, 200]], suspects=range(600)) == "labels"
    assert "merge" in {step.kind for step in adviser(CONFUSED, has_negatives=True).best_steps()}
    assert first(scattered, suspects=range(600)) == "labels"
    assert first([[200], [0, 200], [1, 0, 1]]) == "photos"


def test_a_step_that_was_taken_is_not_advised():
    weak = [[160, 20, 20], [20, 160, 20], [20, 20, 160]]
    assert by_kind(adviser(weak)).keys() >= {"cap", "negatives", "backbone"}
    assert len(advice_text(adviser(weak).best_steps()).splitlines()) <= 10
    taken = adviser(weak, max_error=0.1, has_negatives=True, tried_backbones=True)
    assert not by_kind(taken).keys() & {"cap", "negatives", "backbone"}
    assert by_kind(dataclasses.replace(adviser(CONFUSED), can_update=False))["merge"].command is None


def test_an_accurate_model_that_rejects_nothing_needs_better_features():
    one = adviser([[200], [0, 200], [0, 0, 200]])
    blind = dataclasses.replace(one, assessment=dataclasses.replace(one.assessment, unknown_rejected=0.0))
    assert by_kind(blind).keys() - by_kind(one).keys() == {"backbone"}


def test_photos_of_no_class_that_get_through_call_for_a_higher_threshold():
    one, unknown = adviser(CONFUSED), torch.arange(20.0).double() * 5
    columns = {"unknown_scores": unknown, "unknown_scores_alone": unknown, "unknown_groups": torch.arange(20)}
    scores = dataclasses.replace(one.decision.calibration, held_out_scores=torch.arange(600.0).double(), **columns)
    decision = decide(HeadScore(), scores, CalibrationTargets(), exact=False)
    steps = by_kind(Adviser(NAMES, decision, assess(NAMES, decision)))
    assert "negatives" not in steps
    assert "85% of your photos of no class, not 30%" in steps["reject"].text


def test_the_command_to_merge_merges(colours, tmp_path):  # noqa: F811
    names = "-it's $red", "rot=b c"
    data, folder = shutil.copytree(colours / "old", tmp_path / "data"), tmp_path / "my model"
    (data / "red").rename(data / names[0])
    (data / names[1]).mkdir()
    for photo in sorted((data / names[0]).iterdir())[::2]:
        photo.rename(data / names[1] / photo.name)
    printed = rcd("fit", data, "--out", folder, *TINY).out
    (step,) = (each for each in rcd_mm.load(folder).advice if each.kind == "merge")
    stored = (folder / "assessment.txt").read_text()
    assert "rcd update MODEL --rename" in stored
    assert str(tmp_path) not in stored
    assert len(suspects_in(folder)) == (folder / "audit.csv").read_text().count(",wrong_label,") > 0
    assert step.command in printed
    rcd(*shlex.split(step.command)[1:])
    merged = rcd_mm.load(tmp_path / "my model_merged")
    assert merged.classes == [" or ".join(names), "blue", "green"]
    assert (merged.assessment.accuracy, merged.assessment.classes[0].photos) == (1, 20)
    assert "Did you mean 'green'" in refusal("update", folder, "--rename", "grean", "x", "--out", tmp_path / "x")
