"""Image loading, data sets and class splits. Importing this package registers them with MMPretrain."""

from rcd_mm.datasets.aircraft import OpenSetAircraft
from rcd_mm.datasets.augmentation import AddThenSolarize, VazeRandAugment
from rcd_mm.datasets.base import OpenSetDataset
from rcd_mm.datasets.cars import OpenSetCars
from rcd_mm.datasets.cifar import OpenSetCIFAR10, OpenSetCIFARPlus
from rcd_mm.datasets.classic import OpenSetMNIST, OpenSetSVHN, OpenSetTinyImageNet
from rcd_mm.datasets.cub import OpenSetCUB
from rcd_mm.datasets.digits import OpenSetDigits
from rcd_mm.datasets.folders import OpenSetFolders
from rcd_mm.datasets.openood import OpenOODBenchmark
from rcd_mm.datasets.sampler import EvenClassSampler, PairedBackgroundSampler
from rcd_mm.datasets.transforms import LoadPhoto, PackOpenSetInputs
from rcd_mm.datasets.workers import seed_worker
from rcd_runtime.images.decoding import MAX_PIXELS, file_digest, load_image
from rcd_runtime.scan import find_images

__all__ = [
    "MAX_PIXELS",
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
    "PackOpenSetInputs",
    "PairedBackgroundSampler",
    "VazeRandAugment",
    "file_digest",
    "find_images",
    "load_image",
    "seed_worker",
]
