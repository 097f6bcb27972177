"""The fine-grained data sets of RCD's paper. `rcd_runtime.data.published` reads their layouts."""

from typing import Any

from mmpretrain.registry import DATASETS

from rcd_mm.datasets.base import DataInfo, OpenSetDataset
from rcd_runtime.data.catalogue import Entry
from rcd_runtime.data.published import AIRCRAFT, CARS, CUB
from rcd_runtime.data.selection import Selection

BANNER_ROWS = 20


@DATASETS.register_module()
class OpenSetAircraft(OpenSetDataset):
    """FGVC-Aircraft (Maji et al., 2013) by variant. The default split is `aircraft`, the Semantic Shift Benchmark's.

    Args:
        data_root: The folder `fgvc-aircraft-2013b` or its parent. `rcd download aircraft` gets it.
        remove_banner: Whether `LoadPhoto` cuts off each image's copyright strip, which published figures keep.
    """

    default_split, read = AIRCRAFT.split, AIRCRAFT.read

    def __init__(self, *args: Any, remove_banner: bool = False, **options: Any) -> None:
        self.remove_banner = remove_banner
        super().__init__(*args, **options)

    def sample(self, entry: Entry, selection: Selection) -> DataInfo:
        return super().sample(entry, selection) | ({"banner_rows": BANNER_ROWS} if self.remove_banner else {})

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "remove_banner": self.remove_banner}


@DATASETS.register_module()
class OpenSetCUB(OpenSetDataset):
    """Caltech-UCSD Birds-200-2011 (Wah et al., 2011). The default split is `cub`, the Semantic Shift Benchmark's.

    Args:
        data_root: The folder `CUB_200_2011` or its parent. `rcd download cub` gets it.
    """

    default_split, read = CUB.split, CUB.read


@DATASETS.register_module()
class OpenSetCars(OpenSetDataset):
    """Stanford Cars (Krause et al., 2013). The default split is `cars_first98`, the paper's; `cars_ssb` has tiers.

    Args:
        data_root: A folder with `cars_train/`, `cars_test/`, `devkit/` and `cars_test_annos_withlabels.mat`; or with
            `car_ims/` and `cars_annos.mat`; or with `train/` and `test/` of class folders.
    """

    default_split, read = CARS.split, CARS.read
