"""Decides whether a loader can take other settings and still give the job the same data.

Every command asks `obstacles_to`: findings, `whatif`, the page's curve, `tune` and `--set`.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from unstall.timeline.facts import LoaderSettings


class Kind(enum.Enum):
    UNINSPECTED = "uninspected"
    CHANGED_IN_EPOCHS = "changed_in_epochs"
    CHANGED_IN_STEPS = "changed_in_steps"
    FETCHED_EARLY = "fetched_early"
    OWN_GENERATOR = "own_generator"
    OWN_STATE = "own_state"
    WORKER_SEED = "worker_seed"
    DEVICE = "device"
    UNSHARDED = "unsharded"
    WORKER_INIT = "worker_init"
    ORDER = "order"
    RESUMABLE = "resumable"
    EPOCH_BY_WORKER = "epoch_by_worker"
    TOO_FEW_SHARDS = "too_few_shards"


# For each kind: what would go wrong, and the edit that makes the setting safe.
_WORDS = {
    Kind.UNINSPECTED: ("its dataset could not be inspected", "Check by hand that workers give the same data"),
    Kind.CHANGED_IN_EPOCHS: (
        "the job changes the data between epochs through {}, which does not reach workers that persist",
        "Keep what changes in shared memory (multiprocessing.Value), or pass it with the sampler's indices",
    ),
    Kind.CHANGED_IN_STEPS: (
        "the job changes the data during an epoch through {}, which does not reach workers",
        "Keep what changes in shared memory (multiprocessing.Value), or apply it in the training loop",
    ),
    Kind.FETCHED_EARLY: (
        "the job changes the data through {}, which would come too late for batches that are fetched an epoch ahead",
        "Pass what changes with the indices of a sampler that runs over several epochs",
    ),
    Kind.OWN_GENERATOR: (
        "each worker would get a copy of the generator {}, and repeat its draws",
        "Seed that generator from get_worker_info().seed in a worker_init_fn, or draw from a global one",
    ),
    Kind.OWN_STATE: (
        "loading changes {}, and each worker would change a copy of its own, which ends with the worker",
        "Derive that state from the index or the epoch, open files in each worker, and return results with the sample",
    ),
    Kind.WORKER_SEED: (
        "{} draws from the worker's seed, which stays the same in workers that persist, so epochs would repeat",
        "Draw the seed from torch's global generator, as in torch.randint(2**31, ())",
    ),
    Kind.DEVICE: (
        "loading uses the GPU in {}, which forked workers and pinning cannot",
        "Make batches on the CPU, and move them to the device in the training loop",
    ),
    Kind.UNSHARDED: (
        "its iterable dataset is not known to shard itself, so more workers could repeat data, and fewer give less",
        "Give each worker its share of one order, as in items[info.id :: info.num_workers] with get_worker_info()",
    ),
    Kind.WORKER_INIT: (
        "with no workers its worker_init_fn would never run",
        "Do that work in the dataset, and remove worker_init_fn",
    ),
    Kind.ORDER: (
        "it is not a shuffled training loader, so the job may rely on the order of its batches",
        "Shuffle it if it is trained on; results that are matched by position need the order",
    ),
    Kind.RESUMABLE: (
        "with in_order=False a StatefulDataLoader cannot resume where it stopped",
        "Use a plain DataLoader if the job need not resume within an epoch",
    ),
    Kind.EPOCH_BY_WORKER: (
        "with_epoch() counts for each worker, so the epoch's length would change",
        "Call with_epoch() on the WebLoader, and not on the dataset",
    ),
    Kind.TOO_FEW_SHARDS: (
        "WebDataset fails in a worker that gets no shard, and this rank has {}",
        "Write the data as more shards",
    ),
}


@dataclass(frozen=True)
class Obstacle:
    setting: str
    kind: Kind
    subject: str = ""  # the attribute, function or number that it is about

    @property
    def reason(self) -> str:
        return _WORDS[self.kind][0].format(self.subject)

    @property
    def edit(self) -> str:
        return _WORDS[self.kind][1]


def obstacles_to(
    loader: LoaderSettings, values: Mapping[str, int | bool], *, ranks: int = 1, trains_alone: bool | None = None
) -> list[Obstacle]:
    """Why these settings would change what the job trains or evaluates on. The list is empty if they are safe.

    `trains_alone` is what a recording shows: False if the loader is not trained on, True if it is and no other loader
    is read beside it, and otherwise None.
    """
    workers = values.get("num_workers", loader.num_workers)
    persisted = loader.persistent_workers and not loader.is_rebuilt
    found: dict[str, _Found] = {}
    if workers != loader.num_workers:
        found["num_workers"] = _to_workers(loader, workers, ranks)
    if workers and values.get("persistent_workers", persisted) != persisted:
        found["persistent_workers"] = _to_persistence(loader, not persisted)
    if workers and loader.in_order and not values.get("in_order", True):
        found["in_order"] = _to_any_order(loader, trains_alone)
    if values.get("pin_memory") and not loader.pin_memory:
        found["pin_memory"] = _known((Kind.DEVICE, loader.uses_device))
    if values.get("across_epochs"):  # no setting of the DataLoader's: the next epoch is fetched before this one ends
        found["across_epochs"] = _to_fetching_ahead(loader)
    return [Obstacle(setting, *each) for setting, kinds in found.items() for each in kinds]


_Found = Iterator[tuple[Kind, str]]


def _known(*facts: tuple[Kind, str | None]) -> _Found:
    return ((kind, subject) for kind, subject in facts if subject)


def _to_workers(loader: LoaderSettings, workers: int, ranks: int) -> _Found:
    now, facts = loader.num_workers, loader.library_facts
    if loader.is_inspected is False:
        yield Kind.UNINSPECTED, ""
    if facts.get("with_epoch"):
        yield Kind.EPOCH_BY_WORKER, ""
    if loader.library == "webdataset" and (shards := facts.get("shards")) is not None:
        shards //= ranks if facts.get("split_by_node") else 1
        if workers > max(shards, now):
            yield Kind.TOO_FEW_SHARDS, str(shards)
    if loader.iterable and not loader.shards_itself and max(1, workers) != max(1, now):
        yield Kind.UNSHARDED, ""
    if not workers and loader.has_worker_init:
        yield Kind.WORKER_INIT, ""
    yield from _known((Kind.OWN_STATE, loader.own_state))
    if workers > now:
        yield from _known((Kind.OWN_GENERATOR, loader.own_generator))
    if not now:
        yield from _known((Kind.DEVICE, loader.uses_device), (Kind.CHANGED_IN_STEPS, loader.changed_in_steps))


def _to_persistence(loader: LoaderSettings, persists: bool) -> _Found:
    if loader.is_inspected is False:
        yield Kind.UNINSPECTED, ""
    yield from _known((Kind.OWN_STATE, loader.own_state))
    if not persists:
        yield from _known((Kind.OWN_GENERATOR, loader.own_generator))
        return
    yield from _known(
        (Kind.CHANGED_IN_EPOCHS, _changed_by_the_job(loader)), (Kind.WORKER_SEED, loader.uses_worker_seed)
    )


def _to_fetching_ahead(loader: LoaderSettings) -> _Found:
    setter = "set_epoch()" if loader.dataset_has_set_epoch else None
    return _known((Kind.FETCHED_EARLY, _changed_by_the_job(loader) or setter))


def _changed_by_the_job(loader: LoaderSettings) -> str | None:
    if loader.is_inspected is None:  # Hugging Face's streams keep their epoch in shared memory
        return "set_epoch()" if loader.dataset_has_set_epoch and loader.library != "datasets" else None
    return loader.changed_in_epochs or loader.changed_in_steps


def _to_any_order(loader: LoaderSettings, trains_alone: bool | None) -> _Found:
    if loader.is_resumable:
        yield Kind.RESUMABLE, ""
    shuffles = loader.shuffles or loader.sampler == "RandomSampler"
    if not (shuffles if trains_alone is None else trains_alone):
        yield Kind.ORDER, ""
