"""Fitting the kernel head to the training photos, which also tells what is wrong with them."""

import os
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rcd_mm.features.blanks import blanks_and_noise
from rcd_mm.features.predictor import EncodedSample, Predictor
from rcd_mm.features.table import FeatureTable, encoded, key_text
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.heads.kernel import KernelHead
from rcd_mm.osr.answers import Answers
from rcd_mm.osr.audit.findings import NEAR_DUPLICATE, Finding, audit
from rcd_mm.osr.decision import CalibrationScores
from rcd_mm.osr.kernel import DEFAULT_SETTINGS, fit_kernel, kernel_outputs
from rcd_runtime.data.names import quoted
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.constants import UNKNOWN_NAME
from rcd_runtime.utils.progress import log
from rcd_runtime.utils.tabular import csv_text

AUDIT_COLUMNS = ("path", "label", "finding", "suggested", "key", "twin_key")
_LOWEST_USUAL_SCORES = 0.01
"""A blank must score under this quantile of the known photos' scores, which is the threshold of a high level."""
_USUAL_THRESHOLD = 0.05
"""The quantile that is the threshold of the default level."""
_MOST_SCORE_LOST = 0.1
"""A class whose mean score falls by more looks blank itself, and would be rejected with the blanks."""
_NAMED_STRAYS = 20
_NAMED_SUSPECTS = 3


class HeadFit:
    """The kernel head on a table, with the settings of the model's own head if it is one."""

    def __init__(self, model: OpenSetClassifier, table: FeatureTable, repelled: Tensor | None = None) -> None:
        settings = model.head.settings if isinstance(model.head, KernelHead) else DEFAULT_SETTINGS
        self.table = table
        self.kernel = fit_kernel(table.vectors, table.labels, model.head.num_classes, table.groups, settings, repelled)

    @cached_property
    def answers(self) -> Answers:
        """What each photo is answered once its group is left out."""
        return self.kernel.left_out()

    def evidence(self) -> CalibrationScores:
        table, rows = self.table, self.table.has_held_out_score()
        return CalibrationScores.from_answers(
            self.answers.take(rows), table.keys[rows], table.labels[rows], table.groups[rows]
        )


def guarded_against_blanks(predictor: Predictor, head_fit: HeadFit, images: Sequence[Sample] = ()) -> HeadFit:
    """The fit, or if it would accept a blank or a noise image, one that has learnt some such as photos of no class.

    Where classes are hard to tell apart, the threshold lies near the target of 0. The blanks are then repelled.
    """
    if not head_fit.table.has_held_out_score().any():
        return head_fit
    blanks = FeatureTable.of(predictor, images or blanks_and_noise())
    if _rejects(head_fit, blanks, _LOWEST_USUAL_SCORES):
        return head_fit
    guarded, table = head_fit, head_fit.table.joined(blanks)
    is_blank = torch.arange(len(table.labels)) >= len(head_fit.table.labels)
    for repelled in (None, is_blank):
        taught = HeadFit(predictor.model, table, repelled)
        if not _spares_every_class(head_fit, taught):
            break
        guarded = taught
        if _rejects(guarded, blanks, _LOWEST_USUAL_SCORES):
            return guarded
    if not _rejects(guarded, blanks, _USUAL_THRESHOLD):
        log.warning("This model may accept a blank or a noise image, since some of the training photos look like one.")
    return guarded


def _rejects(fit: HeadFit, blanks: FeatureTable, share: float) -> bool:
    """Whether every blank scores under this quantile of the known photos' scores."""
    _, scores = kernel_outputs(fit.kernel.state, blanks.vectors)
    return bool(scores.max() < fit.answers.scores[fit.table.has_held_out_score()].quantile(share))


def _spares_every_class(before: HeadFit, after: HeadFit) -> bool:
    rows = (before.table.labels >= 0).nonzero().flatten()
    labels, lost = before.table.labels[rows], before.answers.scores[rows] - after.answers.scores[rows]
    return bool((labels.bincount(lost) <= _MOST_SCORE_LOST * labels.bincount()).all())


@dataclass(frozen=True)
class Survey:
    """What the training photos say of each other."""

    samples: Sequence[Sample]
    findings: list[Finding]
    """Their rows count in `samples`."""
    strays: list[Sample]
    kept: list[Sample]
    head_fit: HeadFit
    """Its first rows are the `kept` samples."""
    keep_all: bool = False
    blanks: Sequence[EncodedSample] = ()
    """The blank and noise images that a kernel head was tried on."""

    def features_file(self) -> bytes:
        """All that `rcd update` needs in place of the photos. `StoredFeatures` reads it."""
        blanks = {"blank_vectors": torch.stack([blank.vector for blank in self.blanks])} if self.blanks else {}
        return self.head_fit.table.to_bytes(keep_all=torch.tensor(self.keep_all), **blanks)


def survey(
    predictor: Predictor,
    samples: Sequence[Sample],
    keep_all: bool,
    spared_rows: Container[int] = (),
    blanks: Sequence[EncodedSample] = (),
) -> Survey:
    """Audit the photos and, unless `keep_all`, fit again without the plain strays outside `spared_rows`.

    `blanks` saves the backbone a pass over `blanks_and_noise`.
    """
    head_fit = HeadFit(predictor.model, FeatureTable.of(predictor, samples))
    table = head_fit.table
    findings = audit(table.vectors, table.labels, table.groups, head_fit.answers)
    stray_rows = (
        set() if keep_all else {each.row for each in findings if each.is_clear_outlier and each.row not in spared_rows}
    )
    kept_rows = [row for row in range(len(samples)) if row not in stray_rows]
    if stray_rows:
        head_fit = HeadFit(predictor.model, table.take(torch.tensor(kept_rows)))
    if isinstance(predictor.model.head, KernelHead):
        blanks = blanks or encoded(predictor, blanks_and_noise())
        head_fit = guarded_against_blanks(predictor, head_fit, blanks)
    strays = [samples[finding.row] for finding in findings if finding.row in stray_rows]
    return Survey(samples, findings, strays, [samples[row] for row in kept_rows], head_fit, keep_all, blanks)


def audit_csv(found: Survey, classes: Sequence[str]) -> str:
    """The findings, the most suspect first."""

    def suggestion(finding: Finding) -> str | None:
        if finding.suggested is not None:
            return classes[finding.suggested]
        if finding.duplicate_of is not None:
            return _location(found.samples[finding.duplicate_of])
        return UNKNOWN_NAME if finding.is_clear_outlier else None

    def row(finding: Finding) -> tuple[str | None, ...]:
        sample = found.samples[finding.row]
        twin_key = None if finding.duplicate_of is None else key_text(found.samples[finding.duplicate_of].key())
        return _location(sample), sample.label_name, finding.kind, suggestion(finding), key_text(sample.key()), twin_key

    return csv_text(AUDIT_COLUMNS, map(row, found.findings))


def warn_of_findings(found: Survey, classes: Sequence[str]) -> None:
    """Name the photos that were left out, and the worst of the others."""
    if found.strays:
        names = quoted((sample.id for sample in found.strays), _NAMED_STRAYS)
        log.warning(
            f"Left out photos that plainly belong to no class ({len(found.strays)}): {names}. "
            "audit.csv lists them, and --keep-all keeps them."
        )
    left_out = set(found.strays)
    suspects = [
        (found.samples[finding.row], finding)
        for finding in found.findings
        # A repeat within a class does no harm, since look-alikes are left out together.
        if found.samples[finding.row] not in left_out
        and (finding.kind != NEAR_DUPLICATE or finding.suggested is not None)
    ]
    if suspects:
        worst = "; ".join(
            f"{sample.id!r} looks like {'no class' if finding.suggested is None else repr(classes[finding.suggested])}"
            for sample, finding in suspects[:_NAMED_SUSPECTS]
        )
        log.warning(f"Photos that deserve a second look are in audit.csv ({len(suspects)}). The worst: {worst}.")


def _location(sample: Sample) -> str:
    return os.path.abspath(sample.path) if sample.path else sample.id
