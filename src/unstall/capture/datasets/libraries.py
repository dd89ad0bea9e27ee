"""What a data library's own dataset says about itself. Nothing here imports one, or reads any data."""

from __future__ import annotations

import os
import urllib.parse
from collections.abc import Callable
from typing import Any

from unstall.masking import mask_text
from unstall.timeline.facts import Setting

Facts = dict[str, Setting]


def is_from(value: object, package: str, name: str) -> bool:
    """Whether its class is, or derives from, this class of this package."""
    return any(kind.__name__ == name and kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def unwrapped(dataset: Any) -> Any:
    """Without the wrapper that Accelerate adds only when there are several ranks."""
    return dataset.dataset if is_from(dataset, "accelerate", "IterableDatasetShard") else dataset


def library_of(dataset: Any) -> str | None:
    return next((package for package, (name, _) in _LIBRARIES.items() if is_from(dataset, package, name)), None)


def facts_of(dataset: Any) -> Facts:
    library = library_of(dataset)
    return _LIBRARIES[library][1](dataset) if library else {}


def label_of(dataset: Any) -> str | None:
    """Tells apart streaming datasets of one class: the split, or the last part of the address, of a lone stream."""
    streams: Any = vars(dataset).get("streams", []) if library_of(dataset) == "streaming" else []
    if len(streams) != 1:
        return None
    path = urllib.parse.urlsplit(streams[0].remote).path if streams[0].remote else streams[0].local
    label = str(streams[0].split or os.path.basename(os.path.normpath(path))).strip("./")
    return label if label and mask_text(label) == label else None  # `--set` could not name a loader by a masked one


def _streaming(dataset: Any) -> Facts:
    state = vars(dataset)
    facts = {name: _whole(state.get(name)) for name in ("batch_size", "predownload", "cache_limit")}
    facts["shuffle"] = bool(state.get("shuffle"))
    facts["has_remote"] = any(stream.remote not in (None, stream.local) for stream in state.get("streams", ()))
    if facts["cache_limit"]:
        facts["bytes"] = sum(int(shard.get_raw_size()) for shard in state.get("shards", ()))
    return facts


def _datasets(dataset: Any) -> Facts:
    return {"shards": _whole(getattr(dataset, "num_shards", None) or getattr(dataset, "n_shards", None))}


def _webdataset(dataset: Any) -> Facts:
    state = vars(dataset)
    stages = state.get("pipeline") or [None]
    names = {getattr(stage, "__name__", None) for stage in stages}
    is_listed = is_from(stages[0], "webdataset", "SimpleShardList")
    return {
        "shards": len(stages[0].urls) if is_listed else None,
        "split_by_node": "split_by_node" in names,
        "split_by_worker": "split_by_worker" in names,
        "resampled": is_from(stages[0], "webdataset", "ResampledShards"),
        "with_epoch": state.get("nsamples", -1) > 0,
    }


def _whole(value: Any) -> int | None:
    return int(value) if hasattr(value, "__index__") else None


_LIBRARIES: dict[str, tuple[str, Callable[[Any], Facts]]] = {
    "streaming": ("StreamingDataset", _streaming),
    "datasets": ("IterableDataset", _datasets),
    "webdataset": ("DataPipeline", _webdataset),
    "litdata": ("StreamingDataset", lambda _: {}),
}
