"""The paper's central claim, tested directly: does RCD lean less on a cue that is not the object?

A tinted border follows the class in 95% of the training images. At test it is random, or again the class's own.
The borders and the recipe are those of the shipped plan `planted_border`. Here the photos are written out, since
each is asked about under two borders.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean

from PIL import ImageOps

import rcd_mm
from benchmarks.study import trials
from benchmarks.study.protocol import (
    FINETUNED,
    PER_IMAGE_RCD,
    SEEDS,
    Row,
    StudyFolders,
    Trial,
    build,
    is_stored,
    known_training_images,
    store,
    stored,
)
from rcd_mm.apis.configs import load_config, set_image_size
from rcd_mm.apis.runs import train
from rcd_mm.datasets.borders import border_class, with_border
from rcd_mm.fitting.origin import image_size
from rcd_runtime.images.decoding import load_image
from rcd_runtime.utils.progress import show
from rcd_runtime.utils.tabular import write_csv

DATA, CLASSES = "birds", 10
COLUMNS = ("trial", "seed", "own_border", "random_border", "follows_border", "clean")
CONTROL = Trial("Plain, trained with random borders", "plain")
_PLAIN, _RCD = Trial("Plain", "plain"), Trial("RCD", "rcd", PER_IMAGE_RCD)
_RECIPE = "plain/resnet18_planted_border"
_SIDE = 224

Photos = Mapping[str, Sequence[Path]]


def _framed(source: Path, colour: int, folder: Path) -> Path:
    path = folder / f"{source.parent.name}_{source.stem}_{colour}.png"
    image = ImageOps.fit(load_image(source), (_SIDE, _SIDE))
    with_border(image, colour / CLASSES).save(path, compress_level=1)
    return path


def _labels_file(path: Path, photos: Photos, shown: Callable[[Path, int], Path]) -> Path:
    rows = [(shown(photo, own), name) for own, name in enumerate(photos) for photo in photos[name]]
    write_csv(path, ("path", "label"), rows)
    return path


class Planted:
    """Training and test photos of ten classes, with borders drawn on them. `rng` chooses the random colours."""

    def __init__(self, folders: StudyFolders, training: Photos, tested: Photos, rng: random.Random) -> None:
        self.folders, self.names, folder = folders, list(training), folders.work / "confounder"
        folder.mkdir(exist_ok=True)
        self.recipe = load_config(_RECIPE)

        def framed(share: float) -> Callable[[Path, int], Path]:
            return lambda photo, own: _framed(photo, border_class(own, CLASSES, share, rng), folder)

        follows = self.recipe.train_dataloader.dataset.planted_border
        self.planted = _labels_file(folder / "planted.csv", training, framed(follows))
        self.harmless = _labels_file(folder / "harmless.csv", training, framed(0))
        self.clean = _labels_file(folder / "clean.csv", training, lambda photo, _: photo)
        self.photos = [photo for name in self.names for photo in tested[name]]
        self.labels = [own for own, name in enumerate(self.names) for _ in tested[name]]
        self.colours = [border_class(own, CLASSES, 0, rng) for own in self.labels]
        self.with_own, self.with_random = (
            [_framed(photo, colour, folder) for photo, colour in zip(self.photos, colours, strict=True)]
            for colours in (self.labels, self.colours)
        )

    def _answers(self, trial: Trial, seed: int, labels: Path, *sets: list[Path]) -> list[list[int]]:
        cfg = build(self.folders, FINETUNED, trial, DATA, seed, labels)
        set_image_size(cfg, image_size(self.recipe.test_pipeline))
        cfg.train_cfg.epochs = self.recipe.train_cfg.epochs
        cfg.train_dataloader.batch_size = self.recipe.train_dataloader.batch_size
        cfg.train_dataloader.dataset.holdout = 0
        cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
        train(cfg, quiet=True)
        model = rcd_mm.load(cfg.work_dir)
        return [[self.names.index(each.closest) for each in model.predict(photos)] for photos in sets]

    def _accuracy(self, answers: list[int]) -> float:
        return mean(own == answer for own, answer in zip(self.labels, answers, strict=True))

    def confounded(self, trial: Trial, seed: int) -> Row:
        labels = self.harmless if trial is CONTROL else self.planted
        easy, hard = self._answers(trial, seed, labels, self.with_own, self.with_random)
        answers = zip(self.labels, self.colours, hard, strict=True)
        return {
            "own_border": self._accuracy(easy),
            "random_border": self._accuracy(hard),
            "follows_border": mean(colour == answer for own, colour, answer in answers if colour != own),
        }

    def on_clean_photos(self, trial: Trial, seed: int) -> Row:
        """The accuracy of a second model, which meets no border in training or at test."""
        return {"clean": self._accuracy(*self._answers(trial, seed, self.clean, self.photos))}


def on_test_photos(folders: StudyFolders) -> None:
    rng, images = random.Random(0), known_training_images(folders, DATA)
    photos = {name: images[name] for name in rng.sample(sorted(images), CLASSES)}
    tested = {name: sorted((folders.data / DATA / "test" / name).iterdir()) for name in photos}
    planted = Planted(folders, photos, tested, rng)
    # Folds of the training photos preferred 0.01 to the recipe's 0.03 under a random border.
    slower = [trials.at_rate(trial, 0.01) for trial in (_PLAIN, _RCD, Trial("BackMix", "backmix"))]
    for trial in (CONTROL, _PLAIN, _RCD, *slower):
        for seed in SEEDS:
            key = {"trial": trial.name, "seed": seed}
            if is_stored("confounder", COLUMNS, key):
                continue
            figures = planted.confounded(trial, seed)
            if trial in slower:
                figures |= planted.on_clean_photos(trial, seed)
            store("confounder", COLUMNS, [*stored("confounder", COLUMNS), key | figures])
            show(*key.values(), *(f"{name} {value:.3f}" for name, value in figures.items()))
