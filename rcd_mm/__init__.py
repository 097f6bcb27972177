"""Image classifiers that can answer "unknown". Importing this package registers its parts with MMPretrain."""

from rcd_mm import compat  # noqa: F401  (first: it must act before MMPretrain's models are imported)

# isort: split
from rcd_mm import datasets, engine, evaluation, models  # noqa: F401
