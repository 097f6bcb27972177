"""The readers of label files. Each returns a file's `Labels`, or None if the file is of another format."""

from rcd_runtime.data.labels.formats import coco, image_lists, label_studio, tables
from rcd_runtime.data.labels.label_file import LabelFile, Labels, NoImagesError, NoLabelsError
from rcd_runtime.utils.errors import RCDError, cause_of

# They are tried in this order, so those that take many kinds of file come last.
READERS = (
    coco.read_coco,
    image_lists.read_openmmlab_json,
    label_studio.read_tasks,
    image_lists.read_list,
    label_studio.read_flat_export,
    tables.read_hugging_face,
    tables.read_roboflow_classes,
    tables.read_retinanet,
    tables.read_one_hot,
    tables.read_any_table,
)


def read_labels(file: LabelFile) -> Labels | None:
    """What the first reader that knows the file's format finds in it."""
    if file.is_blank:
        raise NoImagesError(f"{file.path} is empty. Export or copy it again, or delete it.")
    try:
        labels = next(filter(None, (read(file) for read in READERS)), None)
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
