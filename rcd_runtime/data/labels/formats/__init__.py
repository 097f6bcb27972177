"""One reader for each tool's label files. Every module here is imported, and registers its readers."""

import importlib
import pkgutil

from rcd_runtime.data.labels.label_file import READERS, LabelFile, Labels, NoImagesError, NoLabelsError
from rcd_runtime.utils.errors import RCDError, cause_of

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def read_labels(file: LabelFile) -> Labels | None:
    """What the first reader that knows the file's format finds in it."""
    if file.is_blank:
        raise NoImagesError(f"{file.path} is empty. Export or copy it again, or delete it.")
    try:
        labels = next(filter(None, (read(file) for _, read in READERS)), None)
    except RCDError:
        raise
    except RecursionError as error:
        raise RCDError(f"{file.path} is nested more deeply than the limit of about 1,000 levels.") from error
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        if not file.is_json:
            raise
        # JSON can hold any value in any place.
        raise RCDError(f"{file.path} lacks a field of its format, or has a wrong one ({cause_of(error)}).") from error
    if labels and not labels.rows:
        raise NoLabelsError(f"{file.path} lists no images. Add a row with a path and a label for each.")
    return labels
