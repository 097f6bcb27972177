"""Importing this package registers every model part. A new file in one of its folders is found by itself."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
