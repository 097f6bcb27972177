"""What int8, and a crop in the place of the whole picture, do to the answers for whole test sets."""

from collections.abc import Sequence

import numpy as np
from PIL import ImageOps

import rcd_mm
import rcd_runtime
from benchmarks.deploy import Rows, Setup
from rcd_mm.features.predictor import Predictor, labels_of
from rcd_mm.osr.metrics import oscr
from rcd_runtime.data.samples import Sample

Answers = tuple[np.ndarray, np.ndarray]
"""Each photo's score and closest class."""


def _in_torch(model: rcd_mm.Model, samples: Sequence[Sample]) -> Answers:
    score = model.classifier.decision.score
    (answers,) = Predictor(model.classifier).answers(samples, [score])
    return answers.scores.numpy(), answers.closest.numpy()


def _figures(samples: Sequence[Sample], *sides: tuple[Answers, float | None]) -> dict[str, str]:
    labels = labels_of(samples).numpy()
    known, columns = labels >= 0, []
    for (scores, closest), threshold in sides:
        area = oscr(scores[known], (closest == labels)[known], scores[~known])
        columns.append((area, np.mean(scores[known] >= threshold), np.mean(scores[~known] < threshold)))
    names = ("OSCR", "known accepted", "unknown rejected")
    return {name: f"{old:.3f} → {new:.3f}" for name, old, new in zip(names, *columns, strict=True)}


def int8_quality(setup: Setup) -> Rows:
    for name in setup.sets:
        model, samples = rcd_mm.load(setup.model(name)), setup.tested(name)
        small = rcd_runtime.load(setup.exported(name, int8=True))
        answers = small.predict([sample.source for sample in samples])
        scores, closest = zip(*((each.score, model.classes.index(each.closest)) for each in answers), strict=True)
        before = _in_torch(model, samples), model.threshold_value
        after = (np.array(scores), np.array(closest)), small.threshold_value
        yield {"float32 → int8": name, "photos": f"{len(samples):,}", **_figures(samples, before, after)}


def cropping(setup: Setup) -> Rows:
    """Each photo that is not square is also resized and cropped at its centre, as a client might wrongly do."""
    for name in setup.sets:
        model, samples = rcd_mm.load(setup.model(name)), setup.tested(name)
        side = model.classifier.pipeline[0]["short_side"]
        oblong = [row for row, sample in enumerate(samples) if len(set(sample.open().size)) > 1]
        whole = _in_torch(model, samples)
        scores, closest = (column.copy() for column in whole)
        if oblong:
            cropped = [Sample(ImageOps.fit(samples[row].open(side), (side, side))) for row in oblong]
            scores[oblong], closest[oblong] = _in_torch(model, cropped)
        figures = _figures(samples, (whole, model.threshold_value), ((scores, closest), model.threshold_value))
        yield {"whole → cropped": name, "not square": f"{len(oblong) / len(samples):.0%}", **figures}
