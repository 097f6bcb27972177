"""How far `--precision bf16` moves a model's figures on a test set from those of float32."""

import argparse
from pathlib import Path

import rcd_mm
from rcd_mm.datasets import OpenSetFolders
from rcd_mm.datasets.base import samples_of
from rcd_mm.evaluation.summary import summarise
from rcd_mm.store.results import predictions_of
from rcd_runtime.utils.tabular import markdown_table

ALLOWED_GAPS = {"acc": 0.003, "oscr/all": 0.003, "accept_rate": 0.005}


def figures(folder: Path, data: Path, precision: str) -> dict[str, float]:
    model = rcd_mm.load(folder, precision=precision)
    samples = samples_of(OpenSetFolders(data, "test", split=data / "split.json"))
    answers = model.predict(sample.path for sample in samples)
    closest = [model.classes.index(answer.closest) for answer in answers]
    scores, verdicts = [answer.score for answer in answers], [answer.verdict for answer in answers]
    return summarise(predictions_of(model.classes, samples, closest, scores, verdicts))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--birds", type=Path, default=Path("data/birds"), help="holds test/ and split.json")
    args = parser.parse_args()
    exact, halved = (figures(args.model, args.birds, precision) for precision in ("fp32", "bf16"))
    rows = []
    for name, allowed in ALLOWED_GAPS.items():
        gap = halved[name] - exact[name]
        verdict = f"{allowed}" + ("" if abs(gap) <= allowed else ", **missed**")
        rows.append([name, f"{exact[name]:.4f}", f"{halved[name]:.4f}", f"{gap:+.4f}", verdict])
    print(markdown_table(["figure", "float32", "bf16", "gap", "allowed"], rows))


if __name__ == "__main__":
    main()
