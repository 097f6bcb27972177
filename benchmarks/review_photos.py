"""Draw pictures of small parts on a workbench, for the screenshots of `rcd review`. They hold no one else's work.

python -m benchmarks.review_photos DIR
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

SIDE = 256
METALS = [(205, 210, 218), (222, 180, 92), (205, 128, 88), (150, 158, 172)]
PAINTS = [(222, 66, 62), (52, 118, 222), (246, 190, 48), (58, 170, 112), (150, 92, 206), (244, 132, 52)]
BENCHES = [(232, 228, 220), (56, 68, 86), (208, 222, 228), (44, 88, 78), (214, 190, 158), (72, 72, 78)]
KNOWN, NEW = ("button", "gear", "hex nut", "screw", "washer"), ("key", "spring", "star")
TRAINING_PHOTOS, NEW_PHOTOS = 8, 7


def depths(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """For each kind of part, about how far each point lies inside its outline."""
    radius, angle, vary = np.hypot(x, y), np.arctan2(y, x), rng.uniform

    def polygon(corners: int) -> np.ndarray:
        return radius * np.cos(angle % (2 * np.pi / corners) - np.pi / corners)

    def bar(left: float, right: float, half_width: float | np.ndarray) -> np.ndarray:
        return np.minimum(np.minimum(x - left, right - x), half_width - abs(y))

    teeth = 0.09 * np.clip(2 * np.cos(rng.integers(9, 16) * angle), -1, 1)
    thread = np.minimum(0.15 + 0.04 * np.sin(vary(42, 56) * (x + 0.3 * y)), 0.6 * (1 - x))
    notches = 0.11 + (y > 0) * 0.05 * np.sin(vary(16, 26) * x) * (x > 0.1)
    bow = np.minimum(0.4 - np.hypot(x + 0.58, y), np.hypot(x + 0.72, y) - 0.11)
    coils = [
        0.04 - abs(np.hypot(2.2 * (x - at), y) - 0.34) / 1.6 for at in np.linspace(-0.75, 0.75, rng.integers(7, 10))
    ]
    folded = abs(angle % (2 * np.pi / 5) - np.pi / 5)
    return {
        "button": np.minimum(0.75 - radius, np.hypot(abs(x) - 0.17, abs(y) - 0.17) - 0.08),
        "gear": np.minimum(0.76 + teeth - radius, radius - vary(0.14, 0.3)),
        "hex nut": np.minimum(0.68 - polygon(6), radius - vary(0.32, 0.4)),
        "screw": np.maximum(bar(-0.75, 1, thread), bar(-0.95, -0.7, 0.36)),
        "washer": np.minimum(0.76 - radius, radius - vary(0.3, 0.46)),
        "key": np.maximum(bow, bar(-0.3, 0.98, notches)),
        "spring": np.max(coils, axis=0),
        "star": 0.3 - radius * np.cos(folded - vary(1.18, 1.26)),
    }


def drawn(kind: str, rng: np.random.Generator) -> Image.Image:
    down, across = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    place = (across + 1j * down - complex(*rng.uniform(-0.1, 0.1, 2))) * rng.uniform(1.1, 1.4)
    place *= np.exp(2j * np.pi * rng.random())
    depth = depths(place.real, place.imag * rng.uniform(1, 1.2), rng)[kind]
    cover = np.clip(depth * SIDE / 2.5 + 0.5, 0, 1)[..., None]
    height = gaussian_filter(np.sqrt(depth.clip(0, 0.07)) - 0.06 * (kind == "button") * (abs(place) < 0.52), 1.3)
    slope = 26 * sum(weight * each for weight, each in zip((0.8, 0.6), np.gradient(height), strict=True))
    sheen = 0.13 * np.sin(3 * (across + down) + rng.uniform(0, 6)) + rng.normal(0, 0.015, depth.shape)
    colour = rng.choice(PAINTS if kind in ("button", "star") else METALS)
    part = colour * (0.92 + 0.55 * np.tanh(slope) + sheen)[..., None]
    shadow = gaussian_filter(np.roll(cover[..., 0], (8, 6), (0, 1)), 5)
    light = 1 - 0.07 * (across + down) + gaussian_filter(rng.normal(0, 0.07, depth.shape), (0.6, rng.uniform(0.6, 8)))
    bench = rng.choice(BENCHES) * (light * (1 - 0.55 * shadow))[..., None]
    return Image.fromarray((cover * part + (1 - cover) * bench).clip(0, 255).astype(np.uint8))


def write_parts(root: Path) -> None:
    """`train/` with a folder for each known kind and two wrong labels, and `inbox/` with every kind."""
    rng = np.random.default_rng(0)
    plan = [(kind, f"train/{kind}") for kind in KNOWN for _ in range(TRAINING_PHOTOS)]
    plan += [("gear", "train/button"), ("screw", "train/washer")]
    plan += [(kind, "inbox") for kind in rng.permutation((KNOWN + NEW) * NEW_PHOTOS)]
    for number, (kind, folder) in enumerate(plan):
        (root / folder).mkdir(parents=True, exist_ok=True)
        drawn(kind, rng).save(root / folder / f"IMG_{number:04}.jpg", quality=92)


if __name__ == "__main__":
    write_parts(Path(sys.argv[1]))
