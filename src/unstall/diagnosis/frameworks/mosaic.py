"""Fixes in the terms of MosaicML Streaming."""

from __future__ import annotations

import dataclasses
from pathlib import PurePath

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loaders.storage import storage_of
from unstall.analysis.rank import Rank
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.frameworks.rewording import DEEPER, and_also, with_fix
from unstall.wording import counted, size

_AT_BOUNDARY = ("worker_startup", "epoch_refill", "epoch_tail")
_SMALLEST_MOUNT_SHARE = 0.25


def for_streaming(claim: Claim, loader: Loader, rank: Rank) -> Claim:
    if claim.cause in ("epoch_refill", "worker_startup"):
        claim = _for_an_empty_start(claim, loader)
    elif claim.cause == "epoch_tail" and "__iter__" in _streaming_functions(claim):
        text = "It waits for its look-ahead thread: upgrade mosaicml-streaming, whose 0.13 ends that with the epoch."
        claim = with_fix(claim, text)
    elif claim.cause in ("sample_io", "slow_outliers", "no_workers"):
        claim = _for_slow_shards(claim, loader, rank)
    if claim.cause in _AT_BOUNDARY and (count := _interleaved_with(loader, rank)) > 1:
        advice = f"Also, one StreamingDataset(streams=[...]) in place of the {count} loaders has one start to wait for."
        claim = and_also(claim, advice)
    return claim


def _for_an_empty_start(claim: Claim, loader: Loader) -> Claim:
    limit, nbytes = _cache_and_data(loader)
    longer = "an epoch_size of several passes over the data"
    if limit >= nbytes or not _is_downloading(claim):
        if claim.cause == "worker_startup":
            return claim
        return with_fix(claim, f"Set {longer}.", side_effects=["What is done once an epoch is then done less often."])
    text = f"Raise cache_limit above {size(nbytes)}, or leave it out; with no room for that, set {longer}."
    evidence = (
        f"Its shards take {size(nbytes)} and cache_limit is {size(limit)}, so each epoch begins by downloading shards "
        "that were evicted. predownload does not reach into the next epoch."
    )
    effect = f"The `local` folder then holds up to {size(nbytes)} on each host."
    if claim.cause == "worker_startup":
        text = f"{text} Keep the workers as well: persistent_workers=True"
        return with_fix(claim, text, evidence, settings=[], side_effects=[effect, *claim.fix.side_effects])
    return with_fix(claim, text, evidence, side_effects=[effect])


def _for_slow_shards(claim: Claim, loader: Loader, rank: Rank) -> Claim:
    for place in storage_of(rank, loader).places:
        if place.kind in ("fuse", "network") and place.share >= _SMALLEST_MOUNT_SHARE:
            text = f"Give the path under {place.mount} as `remote`, and a folder on a local disk as `local`."
            return dataclasses.replace(
                claim, fix=Fix(text, side_effects=["Each host then keeps a copy of its shards."])
            )
    ahead = loader.settings.library_facts.get("predownload")
    if not ahead or not _is_downloading(claim):
        return claim
    limit, nbytes = _cache_and_data(loader)
    if limit < nbytes and "prepare_shard" in _streaming_functions(claim):
        # The fetching thread downloads only a shard that had arrived and is gone again.
        fix = Fix(f"Raise cache_limit from {size(limit)} (all shards take {size(nbytes)}), or lower predownload.")
        return dataclasses.replace(
            claim, evidence=["Shards are evicted before they are read, and fetched again."], fix=fix
        )
    advice = f"StreamingDataset(predownload={DEEPER * ahead}) starts each download sooner."
    if limit < nbytes and len(loader.epochs) > 1:
        advice += f" Raise cache_limit with it: above {size(nbytes)}, only the first epoch downloads."
    evidence = f"It waits for shards to arrive, and each worker downloads {counted(ahead, 'sample')} ahead."
    if claim.fix.settings:
        return with_fix(claim, f"{claim.fix.text.partition('; or')[0]}; or: {advice}", evidence)
    return with_fix(claim, advice, evidence, gain=None, side_effects=[])


def _cache_and_data(loader: Loader) -> tuple[int, int]:
    """In bytes; both are 0 where nothing is ever evicted."""
    facts = loader.settings.library_facts
    return (facts.get("cache_limit") or 0, facts.get("bytes") or 0) if facts.get("has_remote") else (0, 0)


def _streaming_functions(claim: Claim) -> set[str]:
    stack = [line for hot in claim.profile.hottest()[:1] for line in hot.stack]
    return {line.function for line in stack if "streaming" in PurePath(line.file).parts and not line.is_users}


def _is_downloading(claim: Claim) -> bool:
    return not _streaming_functions(claim).isdisjoint(("_each_sample_id", "prepare_shard"))


def _interleaved_with(loader: Loader, rank: Rank) -> int:
    """How many streaming loaders are trained on during an epoch of this one, itself included."""
    start, end = loader.epochs.start[0], loader.epochs.last_call[0]
    return sum(
        each.settings.library == "streaming"
        and rank.trains_on(each)
        and bool(((each.next_calls.end >= start) & (each.next_calls.end <= end)).any())
        for each in rank.loaders
    )
