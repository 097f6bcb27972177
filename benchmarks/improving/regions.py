"""Test the regions of `rcd explain`: hiding those that counted should cost the class more than hiding others.

    python -m benchmarks.improving.regions MODEL PHOTOS [--count 20]

A fifth of the picture is painted in its mean colour: the regions with the most weight, or the same shape moved to a
random place.
"""

import argparse

import numpy as np
from PIL import Image

import rcd_mm
from rcd_mm.inspection.inspector import ModelInspector
from rcd_runtime.scan import find_images

HIDDEN = 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--count", type=int, default=20)
    args = parser.parse_args()
    model, rng, kept = rcd_mm.load(args.model), np.random.default_rng(0), []
    for path in rng.choice(find_images(args.photos), args.count, replace=False):
        regions = ModelInspector(model).regions(model.prepare(str(path)))
        seen = np.asarray(regions.seen)
        weights = np.asarray(Image.fromarray(regions.weights).resize(regions.seen.size, Image.Resampling.BICUBIC))
        counted = weights > np.quantile(weights, 1 - HIDDEN)
        moved = np.roll(counted, rng.integers(counted.shape), (0, 1))
        hidden = [np.where(mask[..., None], seen.mean((0, 1)).astype(np.uint8), seen) for mask in (counted, moved)]
        logits = model.run([image[..., ::-1] for image in (seen, *hidden)]).logits
        kept.append(logits[:, logits[0].argmax()])
    whole, without_counted, without_others = np.transpose(kept)
    print(f"The closest class's mean logit on {args.count} photos: {whole.mean():.2f}")
    print(f"With the regions that counted hidden: {without_counted.mean():.2f}")
    print(f"With random regions hidden: {without_others.mean():.2f}")
    print(f"Photos on which the regions that counted cost more: {(without_counted < without_others).sum()}")


if __name__ == "__main__":
    main()
