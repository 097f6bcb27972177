"""Waterbirds (Sagawa et al., 2020), in which the background goes with the class in training and not at test."""

import os
from pathlib import Path

from mmpretrain.registry import DATASETS

from rcd_mm.datasets.base import OpenSetDataset
from rcd_runtime.data.catalogue import PARTS, Catalogue, Entry
from rcd_runtime.data.published import PublishedData
from rcd_runtime.utils.tabular import read_table

WATERBIRDS = PublishedData("Waterbirds", "https://github.com/kohpangwei/group_DRO", "metadata.csv and the images")
_METADATA = "metadata.csv"
_MEANINGS = {
    "y": {"0": "landbird", "1": "waterbird"},
    "split": dict(zip("012", PARTS, strict=True)),
    "place": {"0": "land", "1": "water"},
}


def read_waterbirds(root: Path) -> Catalogue:
    folder = WATERBIRDS.locate(root, _METADATA, ("waterbird_complete95_forest2water2",))
    file, entries = folder / _METADATA, []
    for row in read_table(file, ("img_filename", *_MEANINGS)):
        for column, meanings in _MEANINGS.items():
            if row[column] not in meanings:
                fault = f"{column} must be one of {', '.join(meanings)}; got {row[column]!r}"
                raise WATERBIRDS.error(f"{file}, line {row.line}: {fault}")
        label, part, place = (meanings[row[column]] for column, meanings in _MEANINGS.items())
        image = row["img_filename"]
        entries.append(Entry(f"{part}/{image}", os.path.join(folder, image), label, part, attribute=place))
    if not (entries and os.path.isfile(entries[0].path)):
        raise WATERBIRDS.error(f"The images of {file} are not in {folder}")
    return Catalogue(str(folder), entries)


@DATASETS.register_module()
class OpenSetWaterbirds(OpenSetDataset):
    """Land birds and water birds, whose attribute is the background. Its validation part sets the threshold.

    Args:
        data_root: A folder with `metadata.csv`, such as `waterbird_complete95_forest2water2`, or that one's parent.
    """

    read = read_waterbirds
