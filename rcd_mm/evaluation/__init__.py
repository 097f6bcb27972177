"""From a model's answers to figures and result files. Importing it registers the metrics."""

from rcd_mm.evaluation.metrics import OpenSetMacroF1, OSCRMetric, OSRMetric, WorstGroupAccuracy

__all__ = ["OSCRMetric", "OSRMetric", "OpenSetMacroF1", "WorstGroupAccuracy"]
