"""The tests run from a checkout, which would hide a file that the wheel lacks."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest

from tests.test_docs import ROOT, code_blocks


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("rcd_mm", "rcd_runtime", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "setup.py", "rcd_mm_commands.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_wheel_holds_the_package_with_its_configs_and_nothing_else(wheel, source):
    def files(folder):
        return {path.relative_to(source).as_posix() for path in (source / folder).rglob("*") if path.is_file()}

    expected = files("rcd_mm") | files("rcd_runtime") | {f"rcd_mm/{name}" for name in files("configs")}
    assert {name for name in wheel if ".dist-info/" not in name} == {*expected, "rcd_mm_commands.py"}


def test_the_guide_lists_every_requirement_that_an_mm_environment_may_lack(wheel):
    metadata = message_from_bytes(next(text for name, text in wheel.items() if name.endswith("/METADATA")))
    required = {line for line in metadata.get_all("Requires-Dist") if not re.match(r"mm|torch|numpy|.*extra ==", line)}
    (commands,) = (block for block in code_blocks("install.md", "sh") if "--no-deps ." in block)
    assert set(shlex.split(commands.replace("\\\n", "").splitlines()[0])[2:]) == required
