"""A plan's `scores`: more results from one training, computed from the outputs that its folder keeps."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
from rcd_mm.osr.scores import FitData, Score, build_score
from rcd_mm.report.published import SPEED
from rcd_mm.store.model_files import holds_model
from rcd_mm.store.ownership import claim
from rcd_mm.store.results import METRICS_FILE, Run, plotted_rows, predictions_of, read_run, verdicts_of, write_test
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import write_bytes
from rcd_runtime.utils.progress import log

OUTPUTS_FILE = "outputs.safetensors"
TRAINING, HELD_OUT, TEST = "training", "held_out", "test"
MOST_IMAGES_KEPT = 200_000
"""A larger run keeps its outputs only if the plan has scores, since they can take many gigabytes."""


@dataclass(frozen=True)
class RunOutputs:
    """A network's features and logits for all images of its run, from which most scores can be computed."""

    tensors: dict[str, Tensor]
    """`PART.features`, `.logits`, `.labels` and any `.head_score`, and any `layer.weight` and `layer.bias`."""
    tested: list[Sample]

    @classmethod
    def compute(cls, predictor: Predictor, parts: dict[str, Sequence[Sample]]) -> "RunOutputs":
        model, tensors = predictor.model, Columns()

        def outputs_of(inputs: Tensor) -> Columns:
            return {name: each for name, each in model.infer(inputs)._asdict().items() if each is not None}

        for part, samples in parts.items():
            if samples:
                needs_images = part != TRAINING and model.head.needs_map and model.head.has_own_score
                columns = predictor.collect(samples, outputs_of, needs_images) | {"labels": labels_of(samples)}
                tensors |= {f"{part}.{name}": column for name, column in columns.items()}
        if layer := model.head.last_layer():
            tensors |= {f"layer.{name}": each.detach().cpu().clone() for name, each in layer._asdict().items()}
        return cls(tensors, list(parts[TEST]))

    @classmethod
    def read(cls, folder: Path) -> "RunOutputs":
        try:
            tensors = safetensors.torch.load_file(folder / OUTPUTS_FILE)
        except safetensors.SafetensorError as error:
            raise RCDError(f"{folder / OUTPUTS_FILE} is damaged ({error}). Delete it, and it is made again.") from error
        rows = json.loads(tensors.pop("test.images").numpy().tobytes())
        return cls(tensors, [Sample(path, name, label_name=label, tier=tier) for path, name, label, tier in rows])

    def write(self, folder: Path) -> None:
        rows = json.dumps([[each.path or "", each.id, each.label_name, each.tier] for each in self.tested])
        images = torch.frombuffer(bytearray(rows.encode()), dtype=torch.uint8)
        claim(folder, [OUTPUTS_FILE])
        write_bytes(folder / OUTPUTS_FILE, safetensors.torch.save(self.tensors | {"test.images": images}))

    def has(self, part: str) -> bool:
        return f"{part}.logits" in self.tensors

    def of(self, part: str) -> Outputs:
        features, logits = (self.tensors[f"{part}.{name}"] for name in ("features", "logits"))
        return Outputs(features, logits, self.tensors.get(f"{part}.head_score"))

    def suit(self, score: Score) -> bool:
        lacks_layer = score.needs_last_layer and "layer.weight" not in self.tensors
        return not lacks_layer and (not score.needs_head_score or self.of(TEST).head_score is not None)

    def fit_data(self, classes: Sequence[str], seed: int) -> FitData:
        layer = [self.tensors[key] for key in ("layer.weight", "layer.bias") if key in self.tensors]
        labels = self.tensors[f"{TRAINING}.labels"]
        return score_inputs(self.of(TRAINING), labels, classes, LinearLayer(*layer) if layer else None, seed)

    def calibration_scores(self, score: Score) -> CalibrationScores:
        """Rows stand in for the held-out images' keys and groups, which only a cap on errors or a saved model needs."""
        held_out, labels = self.of(HELD_OUT), self.tensors[f"{HELD_OUT}.labels"]
        rows = torch.arange(len(labels))
        return CalibrationScores.from_answers(Answers.from_logits(score(held_out), held_out.logits), rows, labels, rows)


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

    @property
    def seed(self) -> int:
        return self.run.record.get("seed") or 0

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
        data = replace(outputs.fit_data(run.classes, self.seed), probe=self._probe)
        if not fit_scores_to(data, [score], skip_failures=True):
            return
        decision = self._calibrated(score)
        if score.perturbs_input:
            values = self.predictor.answers(self.parts[TEST], [score])[0].scores
        else:
            values = score(outputs.of(TEST))
        if self.writes:
            features, logits, _ = outputs.of(TEST)
            verdicts = verdicts_of(decision, values, logits)
            predictions = predictions_of(run.classes, outputs.tested, logits.argmax(1).tolist(), values, verdicts)
            record = {key: value for key, value in run.record.items() if key != SPEED}
            plotted = features[plotted_rows(len(features)), None]
            write_test(out, run.classes, decision, outputs.tested, predictions, plotted, record, run.losses)

    def _probe(self, score: Score, most: int) -> Tensor:
        return self.predictor.probe(self.parts[TRAINING], score, most)

    def _calibrated(self, score: Score) -> Decision:
        """As in `rcd evaluate`, another score gets the level of the run's own, and no cap on errors."""
        threshold, outputs = self.run.threshold, self.outputs
        if threshold is None:
            return Decision(score)
        targets = CalibrationTargets(threshold.level, threshold.rule)
        if outputs.has(HELD_OUT) and not score.perturbs_input:
            return decide(score, outputs.calibration_scores(score), targets, exact=True)
        training = self.parts[TRAINING]
        in_turn = [] if threshold.exact else [sample for sample in training if sample.label != UNKNOWN]
        photos = self.parts[HELD_OUT], in_turn, training
        return calibrate_scores(self.predictor, [score], targets, *photos, seed=self.seed, skip_failures=True)[0]
