"""Fixes for Hugging Face datasets, WebDataset and Ray Data."""

from __future__ import annotations

import dataclasses

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.causes.fetching import TOO_SLOW_TO_FETCH
from unstall.messages import Message, message


def for_datasets(found: Attribution, loader: Loader, rank: Rank) -> Attribution:
    if found.cause == "idle_workers":
        readers = loader.settings.num_workers * rank.world_size
        return found.advising(message("datasets.more_shards", readers=readers), *_about_shards(loader))
    return found.advising(message("datasets.smaller_buffer")) if found.cause == "epoch_refill" else found


def for_webdataset(found: Attribution, loader: Loader, rank: Rank) -> Attribution:
    if found.cause == "idle_workers":
        readers = loader.settings.num_workers * rank.world_size
        return found.advising(message("webdataset.more_shards", readers=readers), *_about_shards(loader))
    if found.cause == "epoch_refill":
        return found.advising(message("webdataset.smaller_buffer"))
    return found.advising(found.fix.advice, frameworks=["webdataset"]) if found.cause == "sample_io" else found


def _about_shards(loader: Loader) -> list[Message]:
    shards = loader.settings.library_facts.get("shards")
    return [message("library.shards", shards=shards)] if shards else []


def for_ray(found: Attribution, loader: Loader, rank: Rank) -> Attribution:
    """Ray's tasks are not recorded, so what they do with the time, and what a fix will give, is unknown."""
    facts = loader.settings.library_facts
    if found.cause == "epoch_refill":
        parts = [message("ray.materialize")]
        parts += [message("ray.smaller_buffer")] * bool(facts.get("local_shuffle_buffer_size"))
        return found.advising(message("fix.all", parts=parts), side_effects=[message("ray.object_store")])
    if found.cause not in (*TOO_SLOW_TO_FETCH, "row_overhead"):
        return found
    return dataclasses.replace(
        found,
        cause="sample_io",
        title=message("ray.title", name=loader.name),
        evidence=[message("ray.wait", seconds=float(loader.delivered.seconds.mean()))],
        fix=Fix(message("ray.more_tasks", ahead=thresholds.DEEPER_READ_AHEAD * (facts.get("prefetch_batches") or 1))),
    )
