import re
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest

from rcd_mm.apis import configs
from rcd_mm.bench.plan import plan_names, read_plan
from rcd_mm.report import published
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.tabular import read_table
from tests.apis.commands import rcd, refusal
from tests.bench.plans import bench

PAGE = (Path(__file__).parents[2] / "docs" / "research.md").read_text(encoding="utf-8")
TINY = 'configs = "resnet18_folders"\n'


@pytest.fixture(scope="module", autouse=True)
def _read_each_shipped_file_once():
    read, read_once = configs.read_config, cache(configs.read_config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            configs,
            "read_config",
            lambda path: deepcopy(read_once(path)) if configs.CONFIGS in path.parents else read(path),
        )
        yield


def planned(folder, text, **given):
    (folder / "plan.py").write_text(text)
    return read_plan(folder / "plan.py", **given)


@pytest.mark.parametrize("plan", plan_names())
def test_a_shipped_plan_expands_to_runs_whose_configs_load(plan):
    runs = read_plan(plan)
    assert re.search(rf"^\|[^|]*`{plan}`[^|]*\| {len(runs)} \|", PAGE, re.MULTILINE), "Update docs/research.md."
    for run in (run for run in runs if run.seed == runs[-1].seed):
        cfg = run.build()
        assert run.method in (None, cfg.method.name)
        assert cfg.randomness.seed == cfg.train_dataloader.dataset.seed == run.seed


@pytest.mark.parametrize(("plan", "table"), [("table1", "I"), ("table2", "II"), ("table3", "III"), ("table5", "V")])
def test_a_tables_plan_has_the_rows_of_the_papers_table(plan, table):
    rows = read_table(Path(published.__file__).with_name("published.csv"), ("table", *published.KEY_COLUMNS))
    expected = {(f"{row['backbone']}_{row['data']}", row["method"]) for row in rows if row["table"] == table}
    assert {(run.config, run.method) for run in read_plan(plan)} == expected


def test_the_pages_plan_has_the_runs_that_it_says(tmp_path):
    names = [run.name for run in planned(tmp_path, re.search(r"```python\n(configs = .*?)```", PAGE, re.DOTALL)[1])]
    assert f"= {len(names)} runs" in PAGE
    assert f"  {names[2]}/" in PAGE


def test_runs_are_the_product_of_the_keys_seed_by_seed(tmp_path):
    text = """
methods = ["rcd", "plain"]
data = {"a": "photos_a", "b": dict(root="photos_b")}
seeds = [1, 0]
grid = {"model.score": ["msp", "energy"]}
"""
    assert [run.name for run in planned(tmp_path, TINY + text)] == [
        f"{data}/resnet18_folders/{method}/score={score}/seed{seed}"
        for seed in (0, 1)
        for data in "ab"
        for method in ("rcd", "plain")
        for score in ("msp", "energy")
    ]


def test_the_grid_overrides_the_command_which_overrides_a_group_which_overrides_the_plan(tmp_path):
    text = """
options = dict(a=1, b=1, c=1, d=1)
groups = [dict(methods="rcd", options=dict(b=2, c=2, d=2), grid=dict(d=[4])), dict(methods="plain")]
"""
    built = [run.build() for run in planned(tmp_path, TINY + text, options=dict(c=3, d=3))]
    assert [[cfg[key] for key in "abcd"] for cfg in built] == [[1, 2, 3, 4], [1, 1, 3, 3]]


def test_paths_are_found_beside_the_plan(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "split.json").touch()
    (tmp_path / "mine.py").write_text(f"_base_ = [{str(configs.CONFIGS / 'rcd' / 'resnet18_folders.py')!r}]\nmark = 7")
    (run,) = planned(tmp_path, 'configs = "mine.py"\ndata = {"garden": dict(root="photos", split="split.json")}')
    cfg = run.build()
    assert (run.name, cfg.mark, cfg.method.name, cfg.data_name) == ("garden/mine/seed0", 7, "rcd", "garden")
    assert cfg.test_dataloader.dataset.data_root == str(tmp_path / "photos")
    assert cfg.test_dataloader.dataset.split == str(tmp_path / "split.json")


def test_a_given_root_replaces_the_plans_data_and_a_given_background_adds_to_it(tmp_path):
    text = TINY + 'methods = ["entropic", "plain"]\ndata = {"a": dict(root="/a", split="/a.json")}'
    replaced = planned(tmp_path, text, data={"root": "/b"})[0].build()
    assert (replaced.data_name, replaced.train_dataloader.dataset.get("split")) == ("b", None)
    entropic, plain = (run.build() for run in planned(tmp_path, text, data={"background": "/c"}))
    assert [entropic.train_dataloader.dataset[key] for key in ("data_root", "background")] == ["/a", "/c"]
    assert "background" not in plain.train_dataloader.dataset
    assert "score_data" not in plain


def test_a_published_data_set_keeps_its_name_in_any_folder():
    cfg = read_plan("table6", {"root": "/disk/fgvc-aircraft-2013b"})[0].build()
    assert (cfg.data_name, cfg.test_dataloader.dataset.data_root) == ("aircraft", "/disk/fgvc-aircraft-2013b")


def test_any_grid_value_gets_a_folder_of_its_own_inside_the_bench(tmp_path):
    values = ["../up", ".._up", "a b", "a_b", "x" * 300, "x" * 301, dict(type="knn", k=1)]
    names = [Path(run.name) for run in planned(tmp_path, TINY + f"grid = {dict(key=values)}")]
    assert len(set(names)) == len(values)
    assert all(len(name.parts) == 3 and len(name.parts[1]) < 255 for name in names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "configs is empty"),
        ("configs = [", "SyntaxError"),
        ("configs = [3]", "configs[0] must be a name or a path; got 3"),
        ('configs = "rcd/swinb_aircarft"', "Did you mean 'rcd/swinb_aircraft'"),
        ('configs = "swinb_aircarft"', "Did you mean 'swinb_aircraft'"),
        (TINY + 'method = "rcd"', "Did you mean 'methods'"),
        (TINY + 'methods = "RCD"', "Did you mean 'rcd'"),
        (TINY + 'methods = ["rcd", "rcd"]', "twice"),
        (TINY + "seeds = [0.5]", "seeds[0] must be a whole number from 0 to 4,294,967,295; got 0.5"),
        (TINY + "seeds = 3", "seeds must be a list"),
        (TINY + 'data = "photos"', "data must be a dictionary"),
        (TINY + 'data = dict(root="photos")', "must name each data set"),
        (TINY + 'data = {"a": dict(rot="photos")}', "data.a sets 'rot'. Did you mean 'root'"),
        (TINY + 'grid = {"model.score": []}', "model.score is empty"),
        (TINY + 'options = ["a=1"]', "options must be a dictionary"),
        (TINY + 'groups = ["rcd"]', "groups[0] must be a dictionary; got 'rcd'"),
        (TINY + "groups = [{}, dict(table={})]", "groups[1] sets 'table'"),
        (TINY + 'data = {"a": dict(columns="pth=x")}', "data.a.columns: --columns takes"),
        (TINY + "tune = dict(grid=dict(a=[1, 2]), budget=3)", "a budget from 1 to the 2 combinations"),
        (TINY + 'tune = dict(scores="msp", folds=1)', "tune.folds must be a whole number from 2; got 1"),
        (TINY + 'table = dict(published=dict(method="a", figures={}))', "table.published[0].source is missing"),
    ],
)
def test_a_wrong_plan_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(RCDError, match=re.escape(message)):
        planned(tmp_path, text)


def test_a_missing_file_is_not_taken_for_the_shipped_plan_of_its_name(tmp_path):
    with pytest.raises(RCDError, match="There is no plan"):
        read_plan(tmp_path / "table1.py")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'groups = [dict(methods=m, tune=dict(grid=dict(a=g))) for m, g in [("rcd", [1, 2, 3]), ("plain", [1])]]',
            "would get 1 or 3 tuning trials",
        ),
        ("tune = dict(folds=3)", "nothing to choose from"),
        ('tune = dict(scores="all", metric="fpr95")', "tune.metric must be"),
        ('scores = ["enrgy"]', "Did you mean 'energy'"),
        ('table = dict(metrics=["aurocc"])', "Did you mean 'auroc'"),
        ('table = dict(published=[dict(method="a", source="b", figures=dict(c=dict(acc=93.6)))])', "from 0 to 1"),
    ],
)
def test_a_wrong_plan_is_refused_before_any_run(text, message, photos, tmp_path):
    assert message in bench(tmp_path, photos, text, command=refusal)


def test_tables_keep_the_plans_names_and_order_and_a_slurm_job_may_run_alone(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    (tmp_path / "two.json").write_text('{"known": ["red", "blue"]}')
    text = f'data = {{"zebra": {str(photos)!r}, "apple": dict(root={str(photos)!r}, split="two.json")}}'
    bench(tmp_path, photos, text, "--only", 0)
    assert (tmp_path / "out/zebra/mine/seed0/settings.json").is_file()
    assert re.findall(r"^#+ ([a-z]+)", bench(tmp_path, photos, text).out, re.MULTILINE) == ["zebra", "apple"]


def test_a_bench_executes_its_plan_once(tmp_path):
    plan = tmp_path / "plan.py"
    plan.write_text('print("executed")\nconfigs = ["resnet18_folders"]\n')
    assert rcd("bench", plan, "--list", "--out", tmp_path / "out").said.count("executed") == 1
