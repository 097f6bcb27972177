"""A plan's `scores`: more results from one training, computed from the outputs that its folder keeps."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from torch import Tensor

from rcd_mm.bench.plan import ScoreSpec, file_name
from rcd_mm.datasets.base import samples_of
from rcd_mm.engine.processes import is_first_process
from rcd_mm.engine.run_state import RunData
from rcd_mm.features.loading import load_classifier
from rcd_mm.features.predictor import Columns, Predictor, labels_of
from rcd_mm.fitting.calibration import calibrate_scores, fit_scores_to, score_inputs
from rcd_mm.osr.answers import Answers
from rcd_mm.osr.calibration import decide
from rcd_mm.osr.decision import CalibrationScores, CalibrationTargets, Decision
from rcd_mm.osr.outputs import LinearLayer, Outputs
from rcd_mm.osr.scores import Score, build_score
from rcd_mm.report.published import SPEED
from rcd_mm.store.model_files import holds_model
from rcd_mm.store.ownership import claim
from rcd_mm.store.results import METRICS_FILE, Run, plotted_rows, predictions_of, read_run, verdicts_of, write_test
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils import limits
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import write_bytes
from rcd_runtime.utils.progress import collecting_warnings, log

OUTPUTS_FILE = "outputs.safetensors"
TRAINING, HELD_OUT, TEST = "training", "held_out", "test"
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
        scorer.compute_tensors()
    for spec in scores:
        if not (score_folder(folder, spec) / METRICS_FILE).is_file():
            with collecting_warnings() as warnings:
                scorer.write(build_score(spec), score_folder(folder, spec), warnings)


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
    def tensors(self) -> Columns:
        """`PART.features`, `.logits`, `.labels` and any `.head_score`; any `layer.weight` and `layer.bias`; and
        `test.images`, which holds each test image's path, id, label and tier as JSON.
        """
        if not (path := self.folder / OUTPUTS_FILE).is_file():
            return self.compute_tensors()
        try:
            return safetensors.torch.load_file(limits.ARRAY_FILE.check(path))
        except safetensors.SafetensorError as error:
            raise RCDError(f"{path} is damaged ({error}). Delete it, and it is made again.") from error

    def compute_tensors(self) -> Columns:
        model, rows = self.predictor.model, [[s.path or "", s.id, s.label_name, s.tier] for s in self.parts[TEST]]
        tensors = {"test.images": torch.frombuffer(bytearray(json.dumps(rows).encode()), dtype=torch.uint8)}

        def outputs_of(inputs: Tensor) -> Columns:
            return {name: each for name, each in model.infer(inputs)._asdict().items() if each is not None}

        for part, samples in self.parts.items():
            if samples:
                needs_images = part != TRAINING and model.head.needs_map and model.head.has_own_score
                columns = self.predictor.collect(samples, outputs_of, needs_images) | {"labels": labels_of(samples)}
                tensors |= {f"{part}.{name}": column for name, column in columns.items()}
        if layer := model.head.last_layer():
            tensors |= {f"layer.{name}": each.detach().cpu().clone() for name, each in layer._asdict().items()}
        if self.writes:
            claim(self.folder, [OUTPUTS_FILE])
            write_bytes(self.folder / OUTPUTS_FILE, safetensors.torch.save(tensors))
        self.tensors = tensors
        return tensors

    def _outputs(self, part: str) -> Outputs:
        features, logits = (self.tensors[f"{part}.{name}"] for name in ("features", "logits"))
        return Outputs(features, logits, self.tensors.get(f"{part}.head_score"))

    def write(self, score: Score, out: Path, warnings: list[str]) -> None:
        run, seed = self.run, self.run.record.get("seed") or 0
        if score.spec() == (run.record.get("score_options") or build_score(run.record["score"]).spec()):
            return
        tensors, test = self.tensors, self._outputs(TEST)
        rows = json.loads(tensors["test.images"].numpy().tobytes())
        tested = [Sample(path, name, label_name=label, tier=tier) for path, name, label, tier in rows]
        if sorted(each.id for each in tested) != sorted(run.predictions.ids):
            raise RCDError(f"The test images have changed since {self.folder} was tested. Delete that folder.")
        layer = LinearLayer(tensors["layer.weight"], tensors["layer.bias"]) if "layer.weight" in tensors else None
        if (score.needs_last_layer and layer is None) or (score.needs_head_score and test.head_score is None):
            log.info(f"{self.folder}: left out {score.name}, which does not suit this head.")
            return
        data = score_inputs(self._outputs(TRAINING), tensors[f"{TRAINING}.labels"], run.classes, layer, seed)
        if not fit_scores_to(replace(data, probe=self._probe), [score], skip_failures=True):
            return
        decision = self._calibrated(score, seed)
        values = self.predictor.answers(self.parts[TEST], [score])[0].scores if score.perturbs_input else score(test)
        if self.writes:
            verdicts = verdicts_of(decision, values, test.logits)
            predictions = predictions_of(run.classes, tested, test.logits.argmax(1).tolist(), values, verdicts)
            record = {key: value for key, value in run.record.items() if key != SPEED}
            record["warnings"] = [*run.warnings, *warnings]
            plotted = test.features[plotted_rows(len(tested)), None]
            write_test(out, run.classes, decision, tested, predictions, plotted, record, run.losses)

    def _probe(self, score: Score, most: int) -> Tensor:
        return self.predictor.probe(self.parts[TRAINING], score, most)

    def _calibrated(self, score: Score, seed: int) -> Decision:
        """As in `rcd evaluate`, another score gets the level of the run's own, and no cap on errors."""
        threshold, labels = self.run.threshold, self.tensors.get(f"{HELD_OUT}.labels")
        if threshold is None:
            return Decision(score)
        targets = CalibrationTargets(threshold.level, threshold.rule)
        if labels is not None and not score.perturbs_input:
            # Rows stand in for the images' keys and groups, which only a cap on errors or a saved model needs.
            held_out, rows = self._outputs(HELD_OUT), torch.arange(len(labels))
            answers = Answers.from_logits(score(held_out), held_out.logits)
            return decide(score, CalibrationScores.from_answers(answers, rows, labels, rows), targets, exact=True)
        training = self.parts[TRAINING]
        in_turn = [] if threshold.is_held_out else [sample for sample in training if sample.label != UNKNOWN]
        photos = self.parts[HELD_OUT], in_turn, training
        return calibrate_scores(self.predictor, [score], targets, *photos, seed=seed, skip_failures=True)[0]
