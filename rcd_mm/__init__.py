"""Image classifiers that can answer "unknown"."""

from rcd_mm import compat  # noqa: F401
