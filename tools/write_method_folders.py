"""Write what each configs/METHOD/ holds besides its sources: a README, a metafile and the configs of Tables I to III.

The facts come from its method.py, the recipes in configs/plain/, configs/references.bib and the files of figures.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

import yaml

from rcd_mm.apis import configs
from rcd_mm.apis.configs import CONFIGS, METHOD_FILE
from rcd_mm.report import published
from rcd_runtime.utils.tabular import Row, markdown_table, read_table

Settings = dict[str, Any]
MARK = "Written by `python tools/write_method_folders.py`"
_STUDY = CONFIGS.parent / "benchmarks" / "study" / "results" / "test_frozen.csv"
_TIERS = ("easy", "medium", "hard", "all")


@cache
def _settings(path: Path) -> Settings:
    return configs.read_config(path).to_dict()


def is_generated(path: Path) -> bool:
    return MARK in path.read_text(encoding="utf-8").partition("\n")[0]


def paper_rows(method: str) -> dict[str, Row]:
    """The method's rows of Tables I to III, by their recipes."""
    rows = read_table(Path(published.__file__).with_suffix(".csv"), ("table", "method"), all_columns=True)
    own = (row for row in rows if row["method"] == method and row["table"] in ("I", "II", "III"))
    return {f"{row['backbone']}_{row['data']}": row for row in own}


def _bases(path: Path, taken: set[str]) -> Iterator[Path]:
    """The file, or else those of its bases that set no `taken` key. MMEngine refuses two bases that share a key."""
    if taken.isdisjoint(_settings(path)):
        yield path
    elif listed := re.search(r"^_base_ = (\[.*?\])", path.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL):
        for name in ast.literal_eval(listed[1]):
            yield from _bases(Path(os.path.normpath(path.parent / name)), taken)


def _changes(base: Settings, wanted: Settings) -> Settings:
    """What a config that inherits `base` must state to equal `wanted`."""
    if base.keys() - wanted.keys():
        return {"_delete_": True, **wanted}
    return {
        key: _changes(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in wanted.items()
        if key not in base or base[key] != value
    }


def _expression(value: Any, named: Settings) -> str:
    """Python for `value`, in which a list that one of the `named` variables holds is that variable."""
    if isinstance(value, dict):
        return f"dict({', '.join(f'{key}={_expression(each, named)}' for key, each in value.items())})"
    if isinstance(value, list):
        written = f"[{', '.join(_expression(each, named) for each in value)}]"
        return next((name for name, held in named.items() if held == value), written)
    return repr(value)


def _config(method: str, recipe: str, wanted: Settings) -> str:
    own = CONFIGS / method / METHOD_FILE
    bases = [own, *_bases(CONFIGS / "plain" / f"{recipe}.py", set(_settings(own)))]
    inherited = {key: value for base in bases for key, value in _settings(base).items()}
    lines = [
        f"# {MARK} from {METHOD_FILE} and ../plain/{recipe}.py.",
        f"_base_ = {[Path(os.path.relpath(base, own.parent)).as_posix() for base in bases]}",
        "",
    ]
    named = {f"_base_.{key}": value for key, value in inherited.items()}
    # Lists come first, so that the loaders can name the pipelines.
    for key, value in sorted(_changes(inherited, wanted).items(), key=lambda item: not isinstance(item[1], list)):
        lines.append(f"{key} = {_expression(value, named)}")
        named[key] = value
    return "\n".join(lines) + "\n"


def _combined(method: str, recipe: str) -> Settings:
    cfg = configs.load_config(f"plain/{recipe}")
    configs.set_method(cfg, method)
    return cfg.to_dict()


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _paper_results(method: str) -> list[str]:
    def by_tier(row: Row, metric: str) -> str:
        return " / ".join(filter(None, (row[f"{metric}/{tier}"] for tier in _TIERS)))

    rows = [
        [f"[{recipe}]({recipe}.py)", row["table"], row["acc"], by_tier(row, "auroc"), by_tier(row, "oscr")]
        for recipe, row in paper_rows(method).items()
    ]
    introduction = (
        f"**These figures are the paper's, and we have not reproduced them.** The paper is {published.CREDIT}. "
        "Three figures are for easy, medium and hard unknown classes. There are no trained weights to download."
    )
    table = markdown_table(("Config", "Table", "ACC", "AUROC", "OSCR"), rows)
    return ["## The paper's results", _paragraph(introduction), table] if rows else []


def _our_results(method: str) -> list[str]:
    runs = [row for row in read_table(_STUDY, ("method",), all_columns=True) if row["method"] == method]
    rows = []
    for data in dict.fromkeys(run["data"] for run in runs):
        seeds = [run for run in runs if run["data"] == data]
        figures = (f"{mean(float(run[key]) for run in seeds):.3f}" for key in ("acc", "auroc/all", "oscr/all"))
        rows.append([data, f"`{seeds[0]['score']}`", str(len(seeds)), *figures])
    introduction = (
        "These means are from [a small study on frozen DINOv2-S](../../docs/results.md#frozen-dinov2-s), which gives "
        "the commit, the settings and the limits. They cannot be compared with published figures."
    )
    table = markdown_table(("Data", "Score", "Seeds", "ACC", "AUROC", "OSCR"), rows)
    return ["## Our results", _paragraph(introduction), table] if rows else []


def _citation(method: str) -> list[str]:
    entries = re.findall(r"^% (.*)\n(@(?:.+\n)+)", (CONFIGS / "references.bib").read_text(encoding="utf-8"), re.M)
    own = "".join(entry for folders, entry in entries if method in folders.split())
    return ["## Citation", f"```bibtex\n{own}```"] if own else []


def _readme(method: str) -> str:
    path = CONFIGS / method / METHOD_FILE
    facts = _settings(path)["method"]
    stated = {
        "Source": facts["source"],
        "[Fidelity](../../docs/methods.md#methods)": facts["fidelity"],
        "Extra data": facts.get("extra_data") and "It also trains on images of no known class.",
        "Our choices": facts.get("ours"),
        "Approximations": "; ".join(facts.get("approximations", [])),
    }
    parts = [
        f"<!-- {MARK}. Change {METHOD_FILE} or ../references.bib, and rerun it. -->",
        f"# {facts['title']}",
        ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))),
        markdown_table(("", ""), ([name, text] for name, text in stated.items() if text)),
        f"```sh\nrcd fit photos --out model --method {method}\n```",
        *_paper_results(method),
        *_our_results(method),
        *_citation(method),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _metafile(method: str, recipes: dict[str, Settings]) -> str:
    """It has the configs that state their classes, since `get_model` cannot count them."""
    facts = _settings(CONFIGS / method / METHOD_FILE)["method"]
    collection = {
        "Name": facts["title"],
        "Metadata": {"Source": facts["source"], "Fidelity": facts["fidelity"]},
        "README": f"configs/{method}/README.md",
    }
    models = [
        {
            "Name": f"{method}_{recipe}",
            "In Collection": facts["title"],
            "Metadata": {"Training Data": settings["data_name"]},
            "Config": f"configs/{method}/{recipe}.py",
        }
        for recipe, settings in sorted(recipes.items())
        if settings["model"]["head"].get("num_classes")
    ]
    return f"# {MARK}.\n" + yaml.safe_dump({"Collections": [collection], "Models": models}, sort_keys=False, width=120)


def render() -> dict[Path, str]:
    """The text of every generated file. That of a config has yet to be formatted."""
    files, shipped = {}, [CONFIGS / f"{name}.py" for name in configs.config_names()]
    for method in configs.method_names():
        folder = CONFIGS / method
        recipes = {path.stem: _settings(path) for path in shipped if path.parent == folder and not is_generated(path)}
        for recipe in paper_rows(method).keys() - recipes.keys():
            recipes[recipe] = _combined(method, recipe)
            files[folder / f"{recipe}.py"] = _config(method, recipe, recipes[recipe])
        files |= {folder / "README.md": _readme(method), folder / "metafile.yml": _metafile(method, recipes)}
    return files


if __name__ == "__main__":
    rendered = render()
    for earlier in filter(is_generated, CONFIGS.glob("*/*.py")):
        earlier.unlink()
    for target, text in rendered.items():
        target.write_text(text, encoding="utf-8")
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", CONFIGS], check=True)
