"""The package layout; everything else is in pyproject.toml.

`configs/` lies at the top of the repository, where mm users expect it, and is installed as `rcd_mm/configs`.
"""

from setuptools import find_namespace_packages, find_packages, setup

config_folders = [f"rcd_mm.configs.{name}" for name in find_namespace_packages("configs", exclude=["*__pycache__"])]

setup(
    packages=[*find_packages(include=["rcd_mm*", "rcd_runtime*"]), "rcd_mm.configs", *config_folders],
    py_modules=["rcd_mm_commands"],
    package_dir={"rcd_mm": "rcd_mm", "rcd_runtime": "rcd_runtime", "rcd_mm.configs": "configs"},
    package_data={
        "": ["py.typed", "**/*.json", "**/*.csv", "**/*.jinja", "**/*.css", "**/*.html", "**/*.js", "**/*.svg"]
    },
)
