"""The job trains on other data than its author meant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.hazards.hazard import FoundHazard
from unstall.messages import Message, message
from unstall.timeline.arrays import count_before
from unstall.timeline.stacks import Stack, where

_SPLITTERS: dict[tuple[str | None, str], Message] = {
    ("webdataset", "worker"): message("webdataset.split_by_worker"),
    ("webdataset", "rank"): message("webdataset.split_by_rank"),
    ("datasets", "rank"): message("datasets.split_by_rank"),
    ("ray", "rank"): message("ray.split_by_rank"),
}


def duplicate_data(job: Job) -> Iterator[FoundHazard]:
    """Each stream's first batches have a fingerprint: of their indices or, with none, of their contents."""
    holders: dict[tuple[str, bool, int, tuple[int, ...]], set[tuple[int, int]]] = defaultdict(set)
    for rank in job.detailed:
        # Processes that train apart may be the trials of a search, which should see the same data.
        group = rank.number if job.trains_apart else rank.data_parallel_group
        for loader in rank.loaders:
            if loader.settings.accelerate == "dispatch" and rank.number:
                continue  # its workers read ahead, but only rank 0's batches are used
            for worker, prints in _first_fingerprints(loader):
                if len(set(prints)) >= thresholds.FEWEST_MATCHING_BATCHES:
                    # Every rank may well evaluate on all the data.
                    number = rank.number if rank.trains_on(loader) else job.ranks[0].number
                    holders[loader.name, loader.settings.iterable, group, prints].add((number, worker))
    libraries = {each.name: each.settings.library for rank in job.detailed for each in rank.loaders}
    said = set()
    for (name, is_iterable, _, _), same in holders.items():
        ranks = sorted({number for number, _ in same})
        for who, count in (("rank", len(ranks)), ("worker", len({worker for _, worker in same}) * is_iterable)):
            if count > 1 and (name, who) not in said:
                said.add((name, who))
                title = message("duplicate_data.title", who=who, name=name)
                evidence = message("duplicate_data.count", who=who, count=count)
                fix = _SPLITTERS.get((libraries[name], who)) or _how_to_split(who, is_iterable)
                yield FoundHazard("duplicate_data", title, [evidence], fix, name, ranks)


def _how_to_split(who: str, is_iterable: bool) -> Message:
    if who == "worker":
        return message("duplicate_data.split_by_worker")
    return message("duplicate_data.split_by_rank" if is_iterable else "duplicate_data.use_sampler")


def _first_fingerprints(loader: Loader) -> Iterator[tuple[int, tuple[int, ...]]]:
    fetched = loader.fetched
    fetched = fetched[(fetched.epoch == 0) & (fetched.fingerprint != 0)]
    streams = {
        worker: fetched.fingerprint[fetched.worker == worker].tolist() for worker in np.unique(fetched.worker).tolist()
    }
    shortest = min(
        (len(prints) for prints in streams.values() if len(prints) >= thresholds.FEWEST_MATCHING_BATCHES), default=0
    )
    for worker, prints in streams.items():
        yield worker, tuple(prints[:shortest])


def replayed_data(job: Job) -> Iterator[FoundHazard]:
    rank = job.detailed[0]
    for loader, stats in zip(rank.loaders, rank.loader_stats, strict=True):
        if rank.has_model and stats.is_trained_on and (steps := _steps_on_stored_batches(rank, loader)):
            evidence = message("replayed_data.count", batches=int(loader.epochs.batches.max()), steps=steps)
            title, effect = message("replayed_data.title", name=loader.name), message("replayed_data.effect")
            yield FoundHazard("replayed_data", title, [evidence, effect], message("replayed_data.fix"), loader.name)


def _steps_on_stored_batches(rank: Rank, loader: Loader) -> int:
    """The training steps that follow an epoch which fed each step until it ran out. `list(loader)` is deliberate."""
    epochs, times = loader.epochs, rank.steps.time[rank.steps.has_backward]
    begun, ended, replaced = (
        count_before(times, each) for each in (epochs.start, epochs.last_call, np.append(epochs.start[1:], np.inf))
    )
    during, extra = ended - begun, replaced - begun - epochs.batches
    is_replayed = epochs.ran_out & (2 * during > epochs.batches) & (during <= epochs.batches + 1)
    is_replayed &= extra >= thresholds.FEWEST_REPLAYED_STEPS
    if sum(each.is_trained_on and not each.is_nested for each in rank.loader_stats) > 1:
        # The later steps may well be another loader's, so only the line that made the iterator can tell.
        cycling = [n for n in np.unique(epochs.stack).tolist() if _cycles(rank.stacks.stack(n))]
        is_replayed &= np.isin(epochs.stack, cycling)
    elif len(times) - begun[0] - epochs.batches.sum() < thresholds.FEWEST_REPLAYED_STEPS:
        return 0  # they were fetched ahead, during the epoch before
    return int(extra[is_replayed].sum())


def _cycles(stack: Stack) -> bool:
    return (line := where(stack)) is not None and "cycle(" in line.source


def streaming_mistakes(job: Job) -> Iterator[FoundHazard]:
    """MosaicML Streaming divides samples among ranks and workers by itself, in runs of its own batch size."""
    rank = job.detailed[0]
    for loader in rank.loaders:
        settings, ranks = loader.settings, rank.world_size
        if settings.library != "streaming":
            continue
        own, loaders = settings.library_facts.get("batch_size"), settings.batch_size
        if own and loaders and own != loaders:
            yield FoundHazard(
                "batch_size_mismatch",
                message("batch_size_mismatch.title", name=loader.name),
                [
                    message("batch_size_mismatch.sizes", dataset=own, loader=loaders),
                    message("batch_size_mismatch.effect"),
                ],
                message("batch_size_mismatch.fix", loader=loaders),
                loader.name,
            )
        if settings.accelerate and ranks > 1:
            title = message("split_twice.title", ranks=ranks, name=loader.name)
            yield FoundHazard(
                "split_twice", title, [message("split_twice.how")], message("split_twice.fix"), loader.name
            )
