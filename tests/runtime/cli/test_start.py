"""What the `rcd` command imports, in fresh processes."""

import ast
import importlib.metadata
import re
import runpy
import signal
import subprocess
import sys

import pytest

from rcd_runtime.cli import command_parser, commands, main
from tests.runtime.data.layouts import write_folders
from tests.test_docs import ROOT

REPORT = "import atexit, sys; atexit.register(lambda: print('loaded:', *{name.split('.')[0] for name in sys.modules}))"


def python(*lines):
    return subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=ROOT, capture_output=True, text=True)


def loaded(outcome):
    assert outcome.returncode == 0, outcome.stderr
    return set(outcome.stdout.rpartition("loaded:")[2].split())


def rcd(*words):
    return python(REPORT, "from rcd_runtime.cli import main", f"sys.exit(main({list(map(str, words))}))")


@pytest.mark.parametrize(("flag", "shown"), [("--help", "Train on your photos"), ("--version", "rcd_mm 0.")])
def test_help_and_version_load_no_large_library(flag, shown):
    outcome = rcd(flag)
    assert shown in outcome.stdout
    assert not loaded(outcome) & {"torch", "numpy", "PIL", "rich", "rcd_mm"}


def test_check_loads_no_torch(photos):
    outcome = rcd("check", photos, "--split", photos / "split.json")
    assert "holds out 24" in outcome.stdout
    assert not loaded(outcome) & {"torch", "mmengine", "rcd_mm"}


def test_the_commands_of_a_deployed_model_load_only_what_they_need():
    packages = loaded(python(REPORT, "import rcd_runtime.cli.predict, rcd_runtime.cli.monitor, rcd_runtime.cli.serve"))
    assert not packages & {"torch", "rcd_mm", "rich", "fastapi", "uvicorn"}


def test_no_module_of_the_runtime_loads_torch():
    walk = "[__import__(each.name) for each in pkgutil.walk_packages(rcd_runtime.__path__, 'rcd_runtime.')]"
    packages = loaded(python(REPORT, "import pkgutil, rcd_runtime", walk))
    assert "PIL" in packages
    assert not packages & {"torch", "mmengine", "mmcv", "mmpretrain", "rcd_mm"}


@pytest.mark.parametrize("script", ["tools/train.py", "rcd_runtime/__main__.py"])
def test_control_c_during_the_imports_is_one_line(script):
    outcome = python(
        "import runpy, signal, sys",
        "sys.addaudithook(lambda event, what: event == 'import' and what[0] == 'torch' and signal.raise_signal(2))",
        "sys.argv = ['rcd', 'train']",
        f"runpy.run_path({script!r}, run_name='__main__')",
    )
    assert (outcome.returncode, outcome.stderr) == (128 + signal.SIGINT, "Stopped.\n")


def test_the_collector_runs_in_a_command_but_leaves_its_imports_alone():
    outcome = python(
        "import gc",
        "from rcd_runtime.cli import main",
        "main(['monitor', 'absent', 'absent.csv'])",
        "from rcd_runtime.cli.monitor import run",
        "print(gc.isenabled(), any(each is run for each in gc.get_objects()))",
    )
    assert outcome.stdout == "True False\n"


def test_a_class_name_that_the_terminal_cannot_encode_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "caf\\xe9" in rcd("check", write_folders(tmp_path, {"café": 2, "tea": 2})).stdout


def test_every_module_that_can_run_is_a_command():
    files = [file for file in ROOT.glob("rcd_*/cli/*.py") if "\ndef run(" in file.read_text()]
    assert {each.module for each in commands().values()} == {f"{file.parts[-3]}.cli.{file.stem}" for file in files}


@pytest.mark.parametrize("name", commands())
def test_every_option_is_explained(name):
    parser = command_parser(name)
    assert not [action.dest for action in parser._actions if not action.help]
    assert "--import MODULE" in parser.format_help()


def test_the_runtime_names_no_module_of_rcd_mm_even_in_a_string():
    nodes = (node for file in ROOT.glob("rcd_runtime/**/*.py") for node in ast.walk(ast.parse(file.read_bytes())))
    texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    assert not [text for text in texts if re.fullmatch(r"rcd_mm[\w.:]*", text)]


def test_the_runtime_alone_says_what_needs_rcd_mm(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: importlib.metadata.EntryPoints())
    with pytest.raises(SystemExit):
        main(["fit", "photos"])
    assert "For the others, install rcd_mm" in capsys.readouterr().err
    assert main(["predict", str(tmp_path), "a.jpg"]) == 2
    assert "a model folder needs rcd_mm and torch" in capsys.readouterr().err


def test_a_script_runs_its_command_from_a_checkout_that_is_not_installed(monkeypatch, capsys):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: importlib.metadata.EntryPoints())
    monkeypatch.setattr(sys, "argv", ["train.py", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "tools/train.py"), run_name="__main__")
    assert "usage: rcd train" in capsys.readouterr().out
