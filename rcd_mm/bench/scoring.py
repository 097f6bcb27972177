"""A plan's `scores`: more results from one training, computed from the outputs that its folder keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from torch import Tensor

from rcd_mm.bench.outputs import HELD_OUT, OUTPUTS_FILE, TEST, TRAINING, RunOutputs
from rcd_mm.bench.plan import file_name
from rcd_mm.bench.plan_values import ScoreSpec
from rcd_mm.datasets.base import samples_of
from rcd_mm.engine.processes import is_first_process
from rcd_mm.engine.run_state import RunData
from rcd_mm.features.loading import load_classifier
from rcd_mm.features.predictor import Predictor
from rcd_mm.fitting.calibration import fit_scores_to
from rcd_mm.osr.answers import Answers
from rcd_mm.osr.calibration import decide
from rcd_mm.osr.decision import CalibrationScores, CalibrationTargets, Decision
from rcd_mm.osr.scores import Score, build_score
from rcd_mm.report.published import SPEED
from rcd_mm.store.model_files import holds_model
from rcd_mm.store.results import METRICS_FILE, Run, plotted_rows, predictions_of, read_run, verdicts_of, write_test
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log

MOST_IMAGES_KEPT = 200_000
"""A larger run keeps its outputs only if the plan has scores, since they can take many gigabytes."""


def score_folder(run_folder: Path, score: ScoreSpec) -> Path:
    options = dict(score) if isinstance(score, Mapping) else {"type": score}
    words = [options.pop("type"), *(f"{key}={value}" for key, value in options.items())]
    return run_folder / "scores" / file_name(",".join(words))


def score_again(cfg: Config, folder: Path, scores: Sequence[ScoreSpec], launcher: str, keep_outputs: bool) -> None:
    """Write the results of each score that the finished run in `folder` lacks.

    With `keep_outputs` the run has just been trained, and stores its outputs for later scores too.
    """
    scorer = _Scorer(cfg, folder, is_first_process(launcher))
    if keep_outputs and holds_model(folder) and (scores or sum(map(len, scorer.parts.values())) <= MOST_IMAGES_KEPT):
        scorer.compute_outputs()
    for spec in scores:
        if not (score_folder(folder, spec) / METRICS_FILE).is_file():
            scorer.write(build_score(spec), score_folder(folder, spec))


class _Scorer:
    """Opens a run's images and its model only if the stored outputs are missing, or too little for a score."""

    def __init__(self, cfg: Config, folder: Path, writes: bool) -> None:
        self.cfg, self.folder, self.writes = cfg, folder, writes

    @cached_property
    def run(self) -> Run:
        return read_run(self.folder)

    @cached_property
    def parts(self) -> dict[str, Sequence[Sample]]:
        init_default_scope(self.cfg.get("default_scope", "mmpretrain"))
        data = RunData(self.cfg)
        training, tested = [*data.partition.training, *data.partition.background], self.cfg.test_dataloader.dataset
        return {TRAINING: training, HELD_OUT: data.partition.held_out, TEST: samples_of(data.build(tested))}

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(load_classifier(self.folder)[0])

    @cached_property
    def outputs(self) -> RunOutputs:
        return RunOutputs.read(self.folder) if (self.folder / OUTPUTS_FILE).is_file() else self.compute_outputs()

    def compute_outputs(self) -> RunOutputs:
        self.outputs = RunOutputs.compute(self.predictor, self.parts)
        if self.writes:
            self.outputs.write(self.folder)
        return self.outputs

    def write(self, score: Score, out: Path) -> None:
        run, own = self.run, self.run.record["score"]
        if score.spec() == (run.record.get("score_options") or build_score(own).spec()):
            return
        outputs = self.outputs
        if sorted(each.id for each in outputs.tested) != sorted(run.predictions.ids):
            raise RCDError(f"The test images have changed since {self.folder} was tested. Delete that folder.")
        if not outputs.suit(score):
            log.info(f"{self.folder}: left out {score.name}, which does not suit this head.")
            return
        data = replace(outputs.fit_data(run.classes, run.record.get("seed") or 0), probe=self._probe)
        if not fit_scores_to(data, [score], skip_failures=True):
            return
        decision, values = Decision(score), self._values(score, TEST)
        if run.threshold and outputs.has(HELD_OUT):
            answers = Answers.from_logits(self._values(score, HELD_OUT), outputs.of(HELD_OUT).logits)
            rows, labels = torch.arange(len(answers.scores)), outputs.tensors[f"{HELD_OUT}.labels"]
            targets = CalibrationTargets(run.threshold.level, run.threshold.rule)
            decision = decide(score, CalibrationScores.from_answers(answers, rows, labels, rows), targets, exact=True)
        if self.writes:
            features, logits, _ = outputs.of(TEST)
            verdicts = verdicts_of(decision, values, logits)
            predictions = predictions_of(run.classes, outputs.tested, logits.argmax(1).tolist(), values, verdicts)
            record = {key: value for key, value in run.record.items() if key != SPEED}
            plotted = features[plotted_rows(len(features)), None]
            write_test(out, run.classes, decision, outputs.tested, predictions, plotted, record, run.losses)

    def _probe(self, score: Score, most: int) -> Tensor:
        return self.predictor.probe(self.parts[TRAINING], score, most)

    def _values(self, score: Score, part: str) -> Tensor:
        if score.perturbs_input:
            return self.predictor.answers(self.parts[part], [score])[0].scores
        return score(self.outputs.of(part))
