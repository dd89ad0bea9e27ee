"""Fits a fix to the framework that made the loader, or to the library that streams its data."""

from __future__ import annotations

from collections.abc import Callable

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis.attribution import Attribution
from unstall.diagnosis.frameworks.callbacks import with_callbacks
from unstall.diagnosis.frameworks.libraries import for_datasets, for_ray, for_webdataset
from unstall.diagnosis.frameworks.mosaic import for_streaming
from unstall.diagnosis.frameworks.training import for_saving, for_training_frameworks

_LIBRARIES: dict[str | None, Callable[[Attribution, Loader, Rank], Attribution]] = {
    "streaming": for_streaming,
    "datasets": for_datasets,
    "webdataset": for_webdataset,
    "ray": for_ray,
}


def for_frameworks(found: Attribution, rank: Rank) -> Attribution:
    loader = next((loader for loader in rank.loaders if loader.settings.id == found.loader_id), None)
    if loader is None:
        found = with_callbacks(found)
        return for_saving(found) if found.cause == "checkpoint" else found
    if found.fix.obstacle is not None:
        return found  # a framework's name for the setting is no safer
    if (library := _LIBRARIES.get(loader.settings.library)) is not None:
        found = library(found, loader, rank)
    return for_training_frameworks(found, loader, rank)
