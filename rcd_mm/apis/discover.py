"""Clustering the photos that a model rejects into candidate classes, for their owner to name."""

from pathlib import Path

from rcd_mm.apis.model import Model, as_model
from rcd_mm.inspection.candidates import CANDIDATES_FILE, Discovery, find_candidates, write_candidates
from rcd_mm.inspection.inspector import Embedded, ModelInspector, Photos, find_photos
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.outputs import check_output
from rcd_runtime.utils.progress import log

_NAMED_FAULTS = 5


def discover(
    model: Model | str | Path,
    photos: Photos,
    *,
    out: str | Path | None = None,
    train: Data | None = None,
    all_photos: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    columns: Columns = None,
) -> Discovery:
    """Cluster the photos that a model rejects into candidate classes. Their number is found, not given.

    Args:
        model: A `Model`, or its folder.
        photos: An image file or a folder of them, or several of either.
        out: A CSV file to write, with the columns `path`, `group`, an empty `label` to fill in for `update`, and the
            `key` by which that finds each photo.
        train: The model's training photos. A model that stores no features needs them to tune how wide a cluster is.
        all_photos: Whether to cluster the accepted photos too.
        overwrite: Whether to replace `out` even if labels were typed into it, or `discover` did not write it.
        device: Where a model that is given as a folder runs, such as "cpu". By default a GPU if there is one.
        columns: How to read `train` if it is a label file, as in "path=file,label=species".

    Returns:
        A `Discovery`. Its `candidates`, the largest and tightest first, each have a `name`, `paths`, a `tightness` and
        the known class that it `resembles`. Its `unreadable` lists the files that were left out.
    """
    file = None if out is None else Path(out).expanduser()
    if file:
        check_output(file, CANDIDATES_FILE, overwrite)
    paths = list(find_photos(photos))
    model = as_model(model, device)
    if model.threshold is None and not all_photos:
        raise RCDError("The model has no threshold, so it rejects nothing. Run `rcd calibrate`, or pass --all.")
    inspector = ModelInspector(model, train, columns)
    outcomes = dict(zip(paths, inspector.embed(paths), strict=True))
    faults = {path: each for path, each in outcomes.items() if isinstance(each, RCDError)}
    if not (embedded := [each for each in outcomes.values() if isinstance(each, Embedded)]):
        raise RCDError(f"No image could be read. {faults[paths[0]]}")
    for fault in list(faults.values())[:_NAMED_FAULTS]:
        log.warning(f"{fault} It is left out.")
    chosen = [each for each in embedded if all_photos or each.prediction.verdict == "unknown"]
    candidates = find_candidates(inspector.clustering.clusters, chosen)
    if file:
        write_candidates(candidates, file, overwrite)
    return Discovery(candidates, len(embedded), list(faults), tuned=inspector.clustering.cut is not None)
