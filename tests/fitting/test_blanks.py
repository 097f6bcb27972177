"""The guard against blank images, on simulated features."""

from types import SimpleNamespace

import pytest
import torch

from rcd_mm.features.table import NO_GROUP, FeatureTable
from rcd_mm.fitting.survey import HeadFit, guarded_against_blanks
from rcd_mm.osr.kernel import KernelSettings, kernel_outputs

CLASSES, PHOTOS, WIDTH = 40, 1200, 32
PREDICTOR = SimpleNamespace(model=SimpleNamespace(head=SimpleNamespace(num_classes=CLASSES)))


def table_of(vectors, labels):
    rows = torch.arange(len(labels))
    return FeatureTable(vectors, labels, rows, torch.full_like(rows, NO_GROUP), rows)


@pytest.fixture
def guard(monkeypatch):
    """Fits classes of this spread. Returns the fit without and with the guard, and unseen blanks near `centre`."""

    def guard(spread, centre_of):
        torch.manual_seed(0)
        labels, means = torch.arange(PHOTOS) % CLASSES, torch.randn(CLASSES, WIDTH)
        vectors = means[labels] + spread * torch.randn(PHOTOS, WIDTH)
        blanks = centre_of(vectors) + 0.1 * torch.randn(36, WIDTH)
        monkeypatch.setattr(FeatureTable, "of", lambda *_: table_of(blanks[:18], torch.full((18,), -1)))
        plain = HeadFit(PREDICTOR.model, table_of(vectors, labels))
        return plain, guarded_against_blanks(PREDICTOR, plain), blanks[18:]

    return guard


def accepted(fit, vectors):
    return int((kernel_outputs(fit.kernel.state, vectors)[1] >= fit.answers.scores[:PHOTOS].quantile(0.05)).sum())


def test_blanks_are_rejected_where_classes_are_hard_to_tell_apart(guard, monkeypatch):
    monkeypatch.setattr("rcd_mm.fitting.survey.DEFAULT_SETTINGS", KernelSettings(most_exact_photos=0, centres=200))
    _, guarded, unseen = guard(2.5, lambda vectors: vectors[:5].mean(0))
    with_zeros = HeadFit(PREDICTOR.model, guarded.table)
    assert accepted(with_zeros, unseen) > 0
    assert accepted(guarded, unseen) == 0
    assert guarded.answers.closest.tolist() == with_zeros.answers.closest.tolist()


def test_a_class_that_looks_blank_keeps_its_scores_and_gets_a_warning(guard, monkeypatch):
    said = []
    monkeypatch.setattr("rcd_mm.fitting.survey.log.warning", said.append)
    plain, guarded, _ = guard(0.1, lambda vectors: vectors[::CLASSES].mean(0))
    assert guarded is plain
    assert ["may accept a blank" in each for each in said] == [True]
