"""Fast paths on top of the engine. We find each folder's `FEATURES`, and the build finds its `.pxi` files."""

import functools
import importlib
import pkgutil

from .._patching.feature import Feature
from .._patching.installer import LACKING

FOLDERS = [folder.name for folder in pkgutil.iter_modules(__path__)]


def features_in(folder: str) -> list[Feature]:
    return list(importlib.import_module(f"{__name__}.{folder}").FEATURES)


@functools.cache
def discover() -> list[Feature]:
    found: list[Feature] = []
    for folder in FOLDERS:
        try:
            found += features_in(folder)
        except LACKING:  # the installer gets the same error, and reports it
            found.append(Feature(folder, lambda patches, folder=folder: features_in(folder)))  # type: ignore[misc]
    return found
