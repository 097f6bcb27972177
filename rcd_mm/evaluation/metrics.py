"""The open-set metrics as MMEngine evaluators. Together they log the keys of `metrics.json`, behind `osr/`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from mmengine.evaluator import BaseMetric
from mmpretrain.registry import METRICS

from rcd_mm.compat import gather_in_memory
from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import summarise
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER, UNKNOWN


@dataclass(frozen=True)  # MMEngine would turn a named tuple into a plain one.
class Answer:
    tier: str
    label: int
    closest: int
    score: float
    threshold: float | None
    num_classes: int

    @classmethod
    def from_sample(cls, sample: dict) -> "Answer":
        """Read the answer from a data sample.

        A stock classifier sets no score, threshold or tier; its score is then its largest probability.
        """
        label, score, threshold = int(sample["gt_label"]), sample.get("known_score"), sample.get("threshold")
        return cls(
            tier=(sample.get("tier") or ALL_TIERS) if label == UNKNOWN else KNOWN_TIER,
            label=label,
            closest=int(sample["pred_label"]),
            score=float(sample["pred_score"].max() if score is None else score),
            threshold=float(threshold) if threshold is not None and math.isfinite(threshold) else None,
            num_classes=len(sample["pred_score"]),
        )


class SummaryMetric(BaseMetric):
    """The figures of `summarise` that a subclass names. MMEngine refuses a key that two metrics produce."""

    default_prefix = "osr"
    figures: ClassVar[tuple[str, ...]]
    threshold: float | None = None
    fpr95 = "known"

    def __init__(self, collect_device: str = "cpu", prefix: str | None = None, collect_dir: str | None = None) -> None:
        super().__init__(collect_device, prefix, collect_dir)
        gather_in_memory(self)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        # One entry a sample lets MMEngine drop the samples with which it pads the ranks.
        self.results.extend(map(Answer.from_sample, data_samples))

    def compute_metrics(self, results: list[Answer]) -> dict[str, float]:
        predictions = Predictions(
            ids=[str(row) for row in range(len(results))],
            tiers=[answer.tier for answer in results],
            labels=[str(answer.label) for answer in results],
            closest=[str(answer.closest) for answer in results],
            scores=np.array([answer.score for answer in results]),
        )
        threshold = results[0].threshold if self.threshold is None else self.threshold
        classes = [str(label) for label in range(results[0].num_classes)]
        metrics = summarise(predictions, threshold, classes, self.fpr95)
        return {key: value for key, value in metrics.items() if key.partition("/")[0] in self.figures}


@METRICS.register_module()
class OSRMetric(SummaryMetric):
    """Closed-set accuracy, and how well the score parts known images from each tier of unknown ones.

    Args:
        collect_device: As in MMEngine. Either way, the ranks' answers are gathered in memory.
        prefix: What the logged keys begin with; by default "osr".
        collect_dir: A folder that all ranks share, through which to gather the answers instead.
        fpr95: "openood" adds `fpr95_out`, in which unknown is the positive class.
    """

    figures = ("acc", "auroc", "fpr95", "fpr95_out", "aupr_in", "aupr_out")

    def __init__(
        self,
        collect_device: str = "cpu",
        prefix: str | None = None,
        collect_dir: str | None = None,
        fpr95: str = "known",
    ) -> None:
        super().__init__(collect_device, prefix, collect_dir)
        self.fpr95 = fpr95


@METRICS.register_module()
class OSCRMetric(SummaryMetric):
    """OSCR and AURC by tier: the areas that count both a wrong class and an accepted unknown image as errors.

    Args:
        collect_device: As in `OSRMetric`, and so are `prefix` and `collect_dir`.
    """

    figures = ("oscr", "aurc")


@METRICS.register_module()
class OpenSetMacroF1(SummaryMetric):
    """Macro-F1 and the accept and reject rates at a threshold. It logs nothing if there is none.

    Args:
        threshold: The least score that is accepted; by default the model's own.
        kwargs: `collect_device`, `prefix` and `collect_dir`, as in `OSRMetric`.
    """

    figures = ("macro_f1", "accept_rate", "reject_rate")

    def __init__(self, threshold: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.threshold = threshold
