"""The frozen backbone's one look at the test sets, with the choices that validation made."""

from dataclasses import replace
from pathlib import Path

from benchmarks.study import trials
from benchmarks.study.protocol import DATA_SETS, FROZEN, OWN_SCORE, SEEDS, StudyFolders, Trial, build, store, stored
from rcd_mm.apis.runs import train
from rcd_mm.osr.intervals import holm
from rcd_mm.report.ranking import RANKED_BY, Row
from rcd_mm.store.model_files import WEIGHTS_FILE
from rcd_mm.store.results import METRICS_FILE, read_run
from rcd_runtime.utils.progress import show

BEYOND = "rcd_beyond"
FIGURES = ("acc", "auroc/all", RANKED_BY, "accept_rate", "reject_rate/all")
RUN_COLUMNS = ("data", "method", "trial", "score", "seed", *FIGURES)
COMPARISON_COLUMNS = ("data", "method", "low", "high", "against", "gap", "p", "holm")


def chosen(method: str) -> Trial:
    if method == BEYOND:
        return trials.deep_adapter()
    trial, score = trials.best("tuning", trials.rates_of(method))
    if method in trials.SCORES_OF_PLAIN:
        return replace(trial, method=method)
    return trial if score == OWN_SCORE else replace(trial, options={**trial.options, "model.score": score})


def best_baseline() -> str:
    """The baseline that validation ranks first, leaving out methods with extra images.

    Validation chooses, so that the test set does not pick the opponent.
    """
    methods = {row["trial"].partition(",")[0] for row in stored("tuning")} - {"rcd", "entropic", "oe", "mixoe"}
    return trials.best("tuning", [trial for method in sorted(methods) for trial in trials.rates_of(method)])[0].method


def _folder(folders: StudyFolders, data: str, method: str) -> Path:
    return folders.work / "test" / FROZEN / data / method


def test(folders: StudyFolders, methods: list[str]) -> None:
    for seed in SEEDS:
        for method in methods:
            for data in DATA_SETS:
                folder = _folder(folders, data, method) / f"seed{seed}"
                if not (folder / METRICS_FILE).is_file():
                    cfg = build(folders, FROZEN, chosen(method), data, seed)
                    cfg.work_dir = str(folder)
                    show(data, method, seed, f"{train(cfg, quiet=True)[RANKED_BY]:.3f}")
                    (folder / WEIGHTS_FILE).unlink()
    _store(folders)


def _store(folders: StudyFolders) -> None:
    """Store each run's figures, and the intervals and tests, which need predictions that are too large to keep.

    A method without runs in the work folder keeps its stored rows. The opponent's runs must be there.
    """
    against = best_baseline()
    runs = {(row["data"], row["method"], int(row["seed"])): row for row in stored(f"test_{FROZEN}", RUN_COLUMNS)}
    comparisons = {(row["data"], row["method"]): row for row in stored(f"comparisons_{FROZEN}", COMPARISON_COLUMNS)}
    for data in DATA_SETS:
        rows = {
            folder.name: Row.from_runs([read_run(marker.parent) for marker in folder.glob(f"*/{METRICS_FILE}")])
            for folder in sorted(_folder(folders, data, "").iterdir())
        }
        for method, row in rows.items():
            key = {"data": data, "method": method}
            low, high = row.intervals[RANKED_BY]
            comparisons[data, method] = key | {"low": low, "high": high, "against": against}
            if method != against:
                test = row.against(rows[against])
                comparisons[data, method] |= {"gap": test.difference, "p": test.p_value}
            for run in row.runs:
                trial = {"trial": chosen(method).name}
                runs[data, method, run.record["seed"]] = trial | run.record | run.metrics | key
        tested = [row for (own, method), row in comparisons.items() if own == data and method != against]
        for row, corrected in zip(tested, holm([float(row["p"]) for row in tested]), strict=True):
            row["holm"] = corrected
    store(f"test_{FROZEN}", RUN_COLUMNS, runs.values())
    store(f"comparisons_{FROZEN}", COMPARISON_COLUMNS, comparisons.values())
