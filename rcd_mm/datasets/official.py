"""What the readers of published data sets share."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rcd_runtime.data.catalogue import TEST, TRAIN, Catalogue
from rcd_runtime.utils.errors import RCDError


class Download(NamedTuple):
    """Where to get a data set, and what it should look like."""

    name: str
    origin: str
    layout: str

    def error(self, problem: str) -> RCDError:
        return RCDError(
            f"{problem}. Get {self.name} from {self.origin}, and point --data-root at the folder with {self.layout}."
        )

    def locate(self, root: Path, marker: str, sub_folders: tuple[str, ...]) -> Path:
        """The folder with the file `marker`: `root`, or one into which the archive unpacks."""
        for folder in (root, *(root / name for name in sub_folders)):
            if (folder / marker).is_file():
                return folder
        raise self.error(f"{self.name} is not in {root}")

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Turn a missing or malformed annotation into a message."""
        try:
            yield
        except RCDError:
            raise
        except FileNotFoundError as error:
            raise self.error(f"{error.filename or path} is missing") from error
        except (OSError, ValueError, LookupError, EOFError, zlib.error) as error:
            raise self.error(f"The annotations in {path} are damaged ({type(error).__name__}: {error})") from error

    def with_images(self, catalogue: Catalogue) -> Catalogue:
        if missing := missing_image(catalogue):
            raise self.error(f"{catalogue.source} has the annotations of {self.name}, but {missing} is missing")
        return catalogue


def missing_image(catalogue: Catalogue) -> str | None:
    """An absent file among the first and last images of each part, which is enough to tell a layout."""
    for entries in map(catalogue.part, (TRAIN, TEST)):
        for entry in entries[:1] + entries[-1:]:
            if not os.path.isfile(entry.path):
                return entry.path
    return None


def read_pairs(file: Path) -> dict[str, str]:
    """Read lines that hold a key, a space and a value. The value may hold more spaces."""
    lines = file.read_text(encoding="utf-8-sig").splitlines()
    return dict(line.strip().split(maxsplit=1) for line in lines if line.strip())
