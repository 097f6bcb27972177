"""Check the kernel head's settings, its rivals and the near-duplicate rule on training photos. No test photo is read.

    python -m benchmarks.kernel.validation FOLDER [--only heads settings near_duplicates blanks]

FOLDER holds raw features `x` and labels `y`, where -1 marks a class that is not known:

    BACKBONE_SET_train.npz     the training photos, with their `paths`
    BACKBONE_SET_val.npz       optional: photos taken elsewhere
    BACKBONE_SET_copies.npz    optional: augmented copies of some training photos, whose paths are in `sources`
    BACKBONE_blanks.npz          optional: blank and noise images
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from rcd_mm.osr.audit.near_duplicates import DEFAULT_RULE, NearDuplicateRule, find_near_duplicates
from rcd_mm.osr.kernel import DEFAULT_SETTINGS, KernelSolution, kernel_outputs
from rcd_mm.osr.metrics import oscr
from rcd_mm.osr.thresholds import fit_threshold

FOLDS = 4
LEVEL = 0.95
Head = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From training features, their labels and new features, to the new photos' classes and scores."""


@dataclass
class Photos:
    """The known photos of one set under one backbone."""

    folder: Path
    name: str

    def read(self, part: str) -> dict[str, np.ndarray] | None:
        path = self.folder / f"{self.name}_{part}.npz"
        if not path.exists():
            return None
        with np.load(path) as file:
            return {key: file[key][file["y"] >= 0] for key in file}

    @cached_property
    def train(self) -> tuple[Tensor, Tensor]:
        return tensors(self.read("train"))

    @cached_property
    def folds(self) -> Tensor:
        """The fold of each photo. Near-duplicates share one."""
        splits = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0).split(
            *self.train, near_duplicates(*self.train)
        )
        folds = torch.empty_like(self.train[1])
        for fold, (_, held_out) in enumerate(splits):
            folds[held_out] = fold
        return folds


def tensors(arrays: dict[str, np.ndarray]) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])


def near_duplicates(features: Tensor, labels: Tensor, rule: NearDuplicateRule | None = DEFAULT_RULE) -> Tensor:
    if rule is None:
        return torch.arange(len(labels))
    return find_near_duplicates(features, labels, torch.full_like(labels, -1), rule)


def kernel_head(features: Tensor, labels: Tensor, new: Tensor, **changes: float) -> tuple[Tensor, Tensor]:
    fit = KernelSolution(features, labels, int(labels.max()) + 1, settings=replace(DEFAULT_SETTINGS, **changes))
    logits, scores = kernel_outputs(fit.state, new)
    return logits.argmax(1), scores


def logistic_head(features: Tensor, labels: Tensor, new: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    model = LogisticRegression(C=strength, max_iter=500).fit(normalize(features).numpy(), labels.numpy())
    scores, classes = torch.from_numpy(model.predict_proba(normalize(new).numpy())).max(1)
    return classes, scores


def neighbours_head(features: Tensor, labels: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Five neighbours vote with their cosines, and the fifth one's is the score."""
    cosines, nearest = (normalize(new) @ normalize(features).T).topk(5)
    return (one_hot(labels)[nearest] * cosines[..., None]).sum(1).argmax(1), cosines[:, -1]


def mahalanobis_head(features: Tensor, labels: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Mahalanobis++ with a shrinkage of 0.1, since some sets have fewer photos than features."""
    units, members = normalize(features.double()), one_hot(labels).double()
    means = members.T @ units / members.sum(0)[:, None]
    variances, directions = torch.linalg.eigh((units - means[labels]).T.cov())
    whitening = directions * variances.lerp(variances.mean(), 0.1).rsqrt()
    distances, classes = torch.cdist(normalize(new.double()) @ whitening, means @ whitening).min(1)
    return classes, -distances


HEADS: dict[str, Head] = {
    "kernel": kernel_head,
    **{f"logistic regression, C={c}": partial(logistic_head, strength=c) for c in (1, 10, 100)},
    "5 nearest neighbours": neighbours_head,
    "Mahalanobis++": mahalanobis_head,
}
SETTINGS: dict[str, Head] = {
    "default": kernel_head,
    **{f"noise {value}": partial(kernel_head, noise=value) for value in (0.01, 0.1, 0.3)},
    **{f"width {value}": partial(kernel_head, width=value) for value in (0.25, 0.5, 2)},
    **{f"variance weight {value}": partial(kernel_head, variance_weight=value) for value in (0, 0.25, 1)},
}
RULES: dict[str, NearDuplicateRule | None] = {
    "no groups": None,
    "default": DEFAULT_RULE,
    **{f"closeness {value}": replace(DEFAULT_RULE, closeness=value) for value in (0.4, 0.6)},
    **{f"between classes {value}": replace(DEFAULT_RULE, closeness_between=value) for value in (0, 0.15)},
    **{f"gap {value}": replace(DEFAULT_RULE, gap=value) for value in (2, 4)},
    "every class clumped": replace(DEFAULT_RULE, clumped=9, scattered=10),
    "no class clumped": replace(DEFAULT_RULE, clumped=-1, scattered=0),
    **{f"largest share {value}": replace(DEFAULT_RULE, largest_share=value) for value in (0.25, 1)},
}


def open_set_oscr(photos: Photos, head: Head) -> float:
    """The mean OSCR over folds. Each holds out a quarter of the photos, and a quarter of the classes as unknown."""
    (features, labels), results = photos.train, []
    order = torch.randperm(int(labels.max()) + 1, generator=torch.Generator().manual_seed(0))
    for fold in range(FOLDS):
        unknown = order[labels] % FOLDS == fold
        new = unknown | (photos.folds == fold)
        classes, dense_labels = labels[~new].unique(return_inverse=True)
        answers, scores = head(features[~new], dense_labels, features[new])
        known = ~unknown[new]
        results.append(oscr(scores[known], (classes[answers] == labels[new])[known], scores[~known]))
    return float(np.mean(results))


def accepted(fit: KernelSolution, new: Tensor) -> Tensor:
    return kernel_outputs(fit.state, new)[1] >= fit_threshold(fit.left_out().scores.numpy(), LEVEL).value


def grouped_fit(features: Tensor, labels: Tensor, rule: NearDuplicateRule | None = DEFAULT_RULE) -> KernelSolution:
    return KernelSolution(features, labels, int(labels.max()) + 1, near_duplicates(features, labels, rule))


def accept_rates(photos: Photos, rule: NearDuplicateRule | None) -> Iterator[tuple[str, float]]:
    """The share of fresh known photos that a threshold from left-out scores accepts."""
    features, labels = photos.train
    if val := photos.read("val"):
        yield "val", accepted(grouped_fit(features, labels, rule), tensors(val)[0]).double().mean().item()
    else:  # These folds ignore near-duplicates, so that the rule under test does not choose its own fresh photos.
        folds = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)) % FOLDS
        held_out = [folds == fold for fold in range(FOLDS)]
        verdicts = [accepted(grouped_fit(features[~new], labels[~new], rule), features[new]) for new in held_out]
        yield "folds", torch.cat(verdicts).double().mean().item()
    if copies := photos.read("copies"):
        train = photos.read("train")
        fresh = np.isin(train["y"], copies["y"]) & ~np.isin(train["paths"], copies["sources"])
        yield "copies", accepted(grouped_fit(*tensors(copies), rule), features[fresh]).double().mean().item()


def blanks_rejected(photos: Photos) -> dict[str, float]:
    path = photos.folder / f"{photos.name.rpartition('_')[0]}_blanks.npz"
    if not path.exists():
        return {}
    return {photos.name: 1 - accepted(grouped_fit(*photos.train), tensors(np.load(path))[0]).double().mean().item()}


def print_table(title: str, lines: dict[str, dict[str, float]]) -> None:
    columns = list(next(iter(lines.values())))
    if not columns:
        return
    print(f"\n| {title} | " + " | ".join(columns) + " | mean |\n" + "|---" * (len(columns) + 2) + "|")
    for name, line in lines.items():
        figures = [*line.values(), np.mean(list(line.values()))]
        print(f"| {name} | " + " | ".join(f"{figure:.3f}" for figure in figures) + " |", flush=True)


def main() -> None:
    tables = ("heads", "settings", "near_duplicates", "blanks")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*_train.npz"))
    sets = [Photos(options.folder, path.name.removesuffix("_train.npz")) for path in paths]
    if not sets:
        parser.error(f"{options.folder} holds no file named BACKBONE_SET_train.npz.")
    for table, heads in (("heads", HEADS), ("settings", SETTINGS)):
        if table in options.only:
            lines = {name: {each.name: open_set_oscr(each, head) for each in sets} for name, head in heads.items()}
            print_table("OSCR", lines)
    if "near_duplicates" in options.only:
        lines = {
            name: {f"{each.name} {kind}": rate for each in sets for kind, rate in accept_rates(each, rule)}
            for name, rule in RULES.items()
        }
        print_table(f"accepted at {LEVEL}", lines)
    if "blanks" in options.only:
        print_table(
            "blanks", {"rejected": {name: rate for each in sets for name, rate in blanks_rejected(each).items()}}
        )


if __name__ == "__main__":
    main()
