"""A folder that answers by itself: the model, a copy of `rcd_runtime` and the list of packages that it needs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import rcd_runtime
from rcd_mm.store.ownership import claim, locked, own_files, remove
from rcd_runtime.data.names import quoted
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import write_bytes

MODEL_FILE = "model.onnx"
REQUIREMENTS_FILE = "requirements.txt"
PREDICT_PACKAGES = ("numpy", "onnxruntime", "pillow", "pillow-heif", "rich")
SERVE_PACKAGES = ("fastapi", "prometheus-client", "python-multipart", "uvicorn")
_DECIDE_THE_ANSWERS = ("onnxruntime", "pillow")

_README = f"""\
This folder holds an image classifier that can answer "unknown", and all the code that runs it.
It needs Python 3.10 or later. Run these commands in this folder:

    pip install -r {REQUIREMENTS_FILE}
    python -m rcd_runtime predict {MODEL_FILE} PHOTO_OR_FOLDER
    python -m rcd_runtime serve {MODEL_FILE} --port 8000

In Python: rcd_runtime.load("{MODEL_FILE}").predict("photo.jpg")
"""


@contextmanager
def writing_bundle(folder: Path) -> Iterator[None]:
    """Hold a folder that is new, empty or an earlier bundle."""
    with locked(folder):
        names = sorted(path.name for path in folder.glob("[!.]*"))
        if names and REQUIREMENTS_FILE not in own_files(folder):
            raise RCDError(
                f"{folder} is not empty, and is no bundle: it holds {quoted(names, 3)}. Choose a new or empty folder."
            )
        yield


@contextmanager
def around_the_model(folder: Path, model_files: Collection[str]) -> Iterator[None]:
    """Write all but the model, which the block then writes. What only an earlier bundle needed is deleted last."""
    contents = {REQUIREMENTS_FILE: _requirements().encode(), "README.txt": _README.encode(), **_runtime_files()}
    claim(folder, [*contents, *model_files])
    for name, data in contents.items():
        write_bytes(folder / name, data)
    yield
    parts = ("rcd_runtime/", f"{MODEL_FILE}.")
    remove(folder, [name for name in own_files(folder) - {*contents, *model_files} if name.startswith(parts)])


def _runtime_files() -> dict[str, bytes]:
    package = Path(rcd_runtime.__file__).parent
    paths = {path.relative_to(package.parent): path for path in package.rglob("[!.]*") if path.is_file()}
    return {name.as_posix(): path.read_bytes() for name, path in paths.items() if "__pycache__" not in name.parts}


def _requirements() -> str:
    tested = " and ".join(f"{name} {version(name)}" for name in _DECIDE_THE_ANSWERS)
    floors = {"onnxruntime": ">=1.18", "pillow": ">=11.3"}
    lines = [f"# The model was checked with {tested}.", *(name + floors.get(name, "") for name in PREDICT_PACKAGES)]
    return "\n".join([*lines, "# Only `serve` needs these.", *SERVE_PACKAGES, ""])
