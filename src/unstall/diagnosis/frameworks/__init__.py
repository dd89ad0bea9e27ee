"""Words a fix in the terms of the framework that made the loader, or of the library that streams its data."""

from __future__ import annotations

from collections.abc import Callable

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis.finding import Claim
from unstall.diagnosis.frameworks.libraries import for_datasets, for_ray, for_webdataset
from unstall.diagnosis.frameworks.mosaic import for_streaming
from unstall.diagnosis.frameworks.trainers import for_saving, for_training_frameworks

_LIBRARIES: dict[str | None, Callable[[Claim, Loader, Rank], Claim]] = {
    "streaming": for_streaming,
    "datasets": for_datasets,
    "webdataset": for_webdataset,
    "ray": for_ray,
}


def reworded(claim: Claim, rank: Rank) -> Claim:
    loader = next((loader for loader in rank.loaders if loader.settings.id == claim.loader_id), None)
    if loader is None:
        return for_saving(claim) if claim.cause == "checkpoint" else claim
    if claim.fix.obstacle is not None:
        return claim  # a framework's name for the setting is no safer
    if (library := _LIBRARIES.get(loader.settings.library)) is not None:
        claim = library(claim, loader, rank)
    return for_training_frameworks(claim, loader, rank)
