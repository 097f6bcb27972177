"""Measure how soon drift is flagged, and how often a steady stream is.

    python -m benchmarks.drift DATA MODELS [--sets NAME ...]

DATA holds a folder for each set, with `test/` and `split.json`, and MODELS the default model of each, by its name.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

import rcd_mm
from benchmarks.kernel.features import SETS, known_samples, selection_of
from rcd_runtime.predict.drift import TOLERANCE, DriftMonitor, effective_size
from rcd_runtime.utils.tabular import markdown_table

STREAM = 10_000
SHORT_STREAM, REJECTED = 200, 0.4
ORDERS = 100
SIMULATIONS = 300
CHANGED_PHOTOS = 250
CHANGES = {"40% of the light, blur of 2 px": (0.4, 2), "25% of the light, blur of 4 px": (0.25, 4)}
HEADER = ["Flagged", "Median photos until then", "Most"]


def delays(model: rcd_mm.Model, streams: Iterable[np.ndarray], start: int = 0) -> list[str]:
    """In how many streams the flag goes up, and how many photos after `start`."""
    firsts = [model.drift_monitor().update(stream).first_flagged for stream in streams]
    after = [first - start for first in firsts if first]
    return [f"{len(after)} of {len(firsts)}", *([f"{np.median(after):.0f}", str(max(after))] if after else ["", ""])]


def test_scores(root: Path, model: Path) -> tuple[np.ndarray, np.ndarray]:
    """The scores of the test photos, and which are of known classes."""
    (result,) = rcd_mm.evaluate(model, root, split=root / "split.json").values()
    return result.predictions.scores, np.array(result.predictions.tiers) == "known"


def rejecting(scores: np.ndarray, threshold: float, rng: np.random.Generator) -> np.ndarray:
    """A short stream of these scores, in which each photo is rejected with a probability of `REJECTED`."""
    low, high = (rng.choice(scores[side], SHORT_STREAM) for side in (scores < threshold, scores >= threshold))
    return np.where(rng.uniform(size=SHORT_STREAM) < REJECTED, low, high)


def changed(photo: Image.Image, light: float, blur: float) -> Image.Image:
    return ImageEnhance.Brightness(photo.filter(ImageFilter.GaussianBlur(blur))).enhance(light)


def darkened_birds(root: Path, model: rcd_mm.Model, clean: np.ndarray, rng: np.random.Generator) -> str:
    samples, rows = known_samples(selection_of(root), "test"), []
    chosen = [samples[row] for row in rng.choice(len(samples), CHANGED_PHOTOS, replace=False)]
    for name, change in CHANGES.items():
        answers = model.predict(changed(sample.open(), *change) for sample in chosen)
        scores, accepted = np.array([each.score for each in answers]), np.mean([each.known for each in answers])
        for before in (0, STREAM):
            streams = (np.concatenate([rng.choice(clean, before), rng.permutation(scores)]) for _ in range(ORDERS))
            rows.append([name, f"{accepted:.1%}", f"{before:,}", *delays(model, streams, before)])
    return markdown_table(["Known birds with", "Accepted", "Clean photos before", *HEADER], rows)


def steady_streams(population: np.ndarray, rng: np.random.Generator) -> str:
    """Each stream and its own reference are drawn from one population. Extra low scores take it to the tolerance."""
    rows = []
    for size, group_size in ((50, 1), (160, 1), (1600, 1), (1600, 10)):
        groups, row = np.arange(size) // group_size, [f"{size:,}", str(group_size)]
        for extra in (0, TOLERANCE):
            flagged = 0
            for _ in range(SIMULATIONS):
                stream = np.where(
                    rng.uniform(size=STREAM) < extra, population.min() - 1, rng.choice(population, STREAM)
                )
                drift = DriftMonitor(rng.choice(population, size)[groups], groups).update(stream)
                flagged += drift.overall or drift.first_flagged is not None
            row.append(f"{flagged} of {SIMULATIONS:,}")
        rows.append(row)
    return markdown_table(["Reference", "Photos a group", "Flagged", "Flagged at the tolerance's edge"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS)
    args, rows = parser.parse_args(), []
    for name in args.sets:
        rng, model = np.random.default_rng(0), rcd_mm.load(args.models / name)
        scores, is_known = test_scores(args.data / name, args.models / name)
        if name == "birds":
            print(darkened_birds(args.data / name, model, scores[is_known], rng), end="\n\n", flush=True)
        if name == "steel":
            print(steady_streams(scores[is_known], rng), end="\n\n", flush=True)
        independent = effective_size(model.calibration_scores, model.calibration_groups)
        calibration = f"{len(model.calibration_scores):,} ({independent:,.0f})"
        mixed = [rejecting(scores, model.threshold_value, rng) for _ in range(ORDERS)]
        accepted = np.mean(np.array(mixed) >= model.threshold_value)
        rows.append([name, calibration, f"{len(mixed[0]):,} drawn", f"{accepted:.1%}", *delays(model, mixed)])
        for kind, own in (("known", scores[is_known]), ("all", scores)):
            found = delays(model, (rng.permutation(own) for _ in range(ORDERS)))
            rows.append(
                [name, calibration, f"{len(own):,} {kind}", f"{np.mean(own >= model.threshold_value):.1%}", *found]
            )
    print(markdown_table(["Set", "Calibration photos (independent)", "Test photos", "Accepted", *HEADER], rows))


if __name__ == "__main__":
    main()
