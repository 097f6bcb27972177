"""The open-set metrics as MMEngine evaluators. Together they log the keys of `metrics.json`, behind `osr/`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from mmengine.evaluator import BaseMetric
from mmpretrain.registry import METRICS

from rcd_mm.compat import gather_in_memory
from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import summarise
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER, UNKNOWN


class SummaryMetric(BaseMetric):
    """The figures of `summarise` that a subclass names. MMEngine refuses a key that two metrics produce."""

    default_prefix = "osr"
    figures: ClassVar[tuple[str, ...]]
    threshold: float | None = None
    fpr95 = "known"

    def __init__(self, collect_device: str = "cpu", prefix: str | None = None, collect_dir: str | None = None) -> None:
        """Every open-set metric takes these arguments.

        Args:
            collect_device: As in MMEngine. Either way, the ranks' answers are gathered in memory.
            prefix: What the logged keys begin with; by default "osr".
            collect_dir: A folder that all ranks share, through which to gather the answers instead.
        """
        super().__init__(collect_device, prefix, collect_dir)
        gather_in_memory(self)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            label, score = int(sample["gt_label"]), sample.get("known_score")
            tier = (sample.get("tier") or ALL_TIERS) if label == UNKNOWN else KNOWN_TIER
            # A stock classifier sets no score, so its largest probability is used.
            score = float(sample["pred_score"].max() if score is None else score)
            answer = str(int(sample.get("closest_label", sample["pred_label"]))), score, sample.get("verdict")
            # One entry a sample lets MMEngine drop the samples with which it pads the ranks.
            self.results.append((tier, str(label), *answer, sample.get("attribute", ""), len(sample["pred_score"])))

    def compute_metrics(self, results: list[tuple]) -> dict[str, float]:
        tiers, labels, closest, scores, verdicts, attributes, widths = map(list, zip(*results, strict=True))
        ids = list(map(str, range(len(results))))
        given = verdicts if all(verdicts) else None
        predictions = Predictions(ids, tiers, labels, closest, np.array(scores), given, attributes)
        if self.threshold is not None:
            predictions = predictions.at_threshold(self.threshold)
        metrics = summarise(predictions, list(map(str, range(widths[0]))), self.fpr95)
        return {key: value for key, value in metrics.items() if key.partition("/")[0] in self.figures}


@METRICS.register_module()
class OSRMetric(SummaryMetric):
    """Closed-set accuracy, and how well the score parts known images from each tier of unknown ones.

    Args:
        fpr95: "openood" adds `fpr95_out`, in which unknown is the positive class.
    """

    figures = ("acc", "auroc", "fpr95", "fpr95_out", "aupr_in", "aupr_out")

    def __init__(self, *args: Any, fpr95: str = "known", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fpr95 = fpr95


@METRICS.register_module()
class OSCRMetric(SummaryMetric):
    """OSCR and AURC by tier: the areas that count both a wrong class and an accepted unknown image as errors."""

    figures = ("oscr", "aurc")


@METRICS.register_module()
class OpenSetMacroF1(SummaryMetric):
    """Macro-F1 and the accept and reject rates at a threshold. It logs nothing if there is none.

    Args:
        threshold: The least score that is accepted; by default the model's own.
    """

    figures = ("macro_f1", "accept_rate", "reject_rate", "unsure_rate")

    def __init__(self, threshold: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.threshold = threshold


@METRICS.register_module()
class WorstGroupAccuracy(SummaryMetric):
    """The lowest accuracy among the groups of known images that share a class and an `attribute` (Sagawa et al., 2020).

    It logs nothing if the data has no attributes.
    """

    figures = ("worst_group_acc",)
