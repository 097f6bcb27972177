"""Image loading, data sets and class splits. Importing this package registers them with MMPretrain."""

from rcd_mm.datasets.base import OpenSetDataset
from rcd_mm.datasets.classic import OpenSetCIFAR10, OpenSetCIFARPlus, OpenSetMNIST, OpenSetSVHN, OpenSetTinyImageNet
from rcd_mm.datasets.fine_grained import OpenSetAircraft, OpenSetCars, OpenSetCUB
from rcd_mm.datasets.folders import OpenSetDigits, OpenSetFolders
from rcd_mm.datasets.openood import OpenOODBenchmark, ResizeEdgeUnlessCropped
from rcd_mm.datasets.sampler import EvenClassSampler, PairedBackgroundSampler, seed_worker
from rcd_mm.datasets.transforms import AddThenSolarize, LoadPhoto, PackOpenSetInputs, VazeRandAugment
from rcd_mm.datasets.waterbirds import OpenSetWaterbirds
from rcd_runtime.images.decoding import load_image

__all__ = [
    "AddThenSolarize",
    "EvenClassSampler",
    "LoadPhoto",
    "OpenOODBenchmark",
    "OpenSetAircraft",
    "OpenSetCIFAR10",
    "OpenSetCIFARPlus",
    "OpenSetCUB",
    "OpenSetCars",
    "OpenSetDataset",
    "OpenSetDigits",
    "OpenSetFolders",
    "OpenSetMNIST",
    "OpenSetSVHN",
    "OpenSetTinyImageNet",
    "OpenSetWaterbirds",
    "PackOpenSetInputs",
    "PairedBackgroundSampler",
    "ResizeEdgeUnlessCropped",
    "VazeRandAugment",
    "load_image",
    "seed_worker",
]
