"""Fixes for MosaicML Streaming."""

from __future__ import annotations

import dataclasses

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loaders.storage import storage_of
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.messages import message
from unstall.timeline.stacks import packages_of

_AT_BOUNDARY = ("worker_startup", "epoch_refill", "epoch_tail")


def for_streaming(found: Attribution, loader: Loader, rank: Rank) -> Attribution:
    if found.cause in ("epoch_refill", "worker_startup"):
        found = _for_an_empty_start(found, loader)
    elif found.cause == "epoch_tail" and "__iter__" in _streaming_functions(found):
        found = found.advising(message("streaming.upgrade"))
    elif found.cause in ("sample_io", "slow_outliers", "no_workers"):
        found = _for_slow_shards(found, loader, rank)
    if found.cause in _AT_BOUNDARY and (count := _interleaved_with(loader, rank)) > 1:
        more = message("streaming.one_dataset", loaders=count)
        found = found.advising(message("fix.also", first=found.fix.advice, second=more))
    return found


def _for_an_empty_start(found: Attribution, loader: Loader) -> Attribution:
    limit, nbytes = _cache_and_data(loader)
    if limit >= nbytes or not _is_downloading(found):
        if found.cause == "worker_startup":
            return found
        return found.advising(message("streaming.longer_epochs"), side_effects=[message("streaming.fewer_epochs")])
    advice, effect = message("streaming.cache_all", nbytes=nbytes), message("streaming.fills_local", nbytes=nbytes)
    evidence = message("streaming.evicted_by_epoch", nbytes=nbytes, limit=limit)
    if found.cause == "worker_startup":
        advice = message("fix.all", parts=[advice, message("streaming.keep_workers")])
        return found.advising(advice, evidence, settings=[], side_effects=[effect, *found.fix.side_effects])
    return found.advising(advice, evidence, side_effects=[effect])


def _for_slow_shards(found: Attribution, loader: Loader, rank: Rank) -> Attribution:
    for place in storage_of(rank, loader).places:
        if place.kind in ("fuse", "network") and place.share >= thresholds.SLOW_MOUNT_SHARE:
            fix = Fix(message("streaming.use_remote", mount=place.mount), side_effects=[message("streaming.copies")])
            return dataclasses.replace(found, fix=fix)
    ahead = loader.settings.library_facts.get("predownload")
    if not ahead or not _is_downloading(found):
        return found
    limit, nbytes = _cache_and_data(loader)
    if limit < nbytes and "prepare_shard" in _streaming_functions(found):
        # The fetching thread downloads only a shard that had arrived and is gone again.
        fix = Fix(message("streaming.larger_cache", limit=limit, nbytes=nbytes))
        return dataclasses.replace(found, evidence=[message("streaming.evicted_unread")], fix=fix)
    advice = message("streaming.predownload", ahead=thresholds.DEEPER_READ_AHEAD * ahead)
    if limit < nbytes and len(loader.epochs) > 1:
        advice = message("fix.all", parts=[advice, message("streaming.cache_too", nbytes=nbytes)])
    evidence = message("streaming.waits_for_shards", ahead=ahead)
    if found.fix.settings:
        settings = message("fix.settings", settings=found.fix.settings)
        return found.advising(message("fix.either", first=settings, second=advice), evidence)
    return found.advising(advice, evidence, gain=None, side_effects=[])


def _cache_and_data(loader: Loader) -> tuple[int, int]:
    """In bytes; both are 0 where nothing is ever evicted."""
    facts = loader.settings.library_facts
    return (facts.get("cache_limit") or 0, facts.get("bytes") or 0) if facts.get("has_remote") else (0, 0)


def _streaming_functions(found: Attribution) -> set[str]:
    stack = [line for hot in found.profile.hottest()[:1] for line in hot.stack]
    return {line.function for line in stack if "streaming" in packages_of([line])}


def _is_downloading(found: Attribution) -> bool:
    return not _streaming_functions(found).isdisjoint(("_each_sample_id", "prepare_shard"))


def _interleaved_with(loader: Loader, rank: Rank) -> int:
    """How many streaming loaders are trained on during an epoch of this one, itself included."""
    start, end = loader.epochs.start[0], loader.epochs.last_call[0]
    return sum(
        each.settings.library == "streaming"
        and rank.trains_on(each)
        and bool(((each.next_calls.end >= start) & (each.next_calls.end <= end)).any())
        for each in rank.loaders
    )
