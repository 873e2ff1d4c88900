"""For `nox -s torch_diff`."""

from . import _features
from ._corrections import features as corrections
from ._engine import features as engine
from ._merging.switch import MERGING
from ._patching.feature import Feature


def all_features() -> list[Feature]:
    in_folders = (feature for folder in _features.FOLDERS for feature in _features.features_in(folder))
    return [*engine.FEATURES, *in_folders, MERGING, *corrections.FEATURES]


def locked_places() -> dict[str, list[str]]:
    """Each with the features that name it."""
    found: dict[str, list[str]] = {}
    for feature in all_features():
        for place in (*feature.replaces, *feature.mirrors, *feature.wraps):
            found.setdefault(place, []).append(feature.name)
    return found
