"""Fixes in the terms of Hugging Face datasets, WebDataset and Ray Data."""

from __future__ import annotations

import dataclasses
import re

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.frameworks.rewording import DEEPER, NEEDS_MORE_HANDS, with_fix
from unstall.wording import counted, duration


def for_datasets(claim: Claim, loader: Loader, rank: Rank) -> Claim:
    readers = loader.settings.num_workers * rank.world_size
    if claim.cause == "idle_workers":
        text = f"Write the data as a multiple of {readers} files, or use to_iterable_dataset(num_shards={readers})."
        return with_fix(claim, text, *_about_shards(loader))
    if claim.cause == "epoch_refill":
        return with_fix(claim, "Lower shuffle(buffer_size=...), or make one epoch of several passes with repeat().")
    return claim


def for_webdataset(claim: Claim, loader: Loader, rank: Rank) -> Claim:
    if claim.cause == "idle_workers":
        text = f"Write a multiple of {loader.settings.num_workers * rank.world_size} shards of like size"
        return with_fix(claim, f"{text}.", *_about_shards(loader))
    if claim.cause == "epoch_refill":
        return with_fix(claim, "Lower shuffle(initial=...), so that samples come while the buffer fills.")
    if claim.cause == "sample_io":
        return with_fix(claim, re.sub(r"unstall\.pipeline\.\w+\(.*?\)", "WebDataset(cache_dir=...)", claim.fix.text))
    return claim


def _about_shards(loader: Loader) -> list[str]:
    shards = loader.settings.library_facts.get("shards")
    return [f"The dataset has {counted(shards, 'shard')}, and each goes to one worker."] if shards else []


def for_ray(claim: Claim, loader: Loader, rank: Rank) -> Claim:
    """Ray's tasks are not recorded, so what they do with the time, and what a fix will give, is unknown."""
    if claim.cause == "epoch_refill":
        text = "Call materialize() after the steps that are not random, so that they do not run again at every epoch."
        text += " Lower local_shuffle_buffer_size." * bool(
            loader.settings.library_facts.get("local_shuffle_buffer_size")
        )
        return with_fix(claim, text, side_effects=["The data is then kept in Ray's object store, or spilled to disk."])
    if claim.cause not in (*NEEDS_MORE_HANDS, "row_overhead"):
        return claim
    waits, ahead = loader.delivered.end - loader.delivered.start, loader.settings.library_facts.get("prefetch_batches")
    fix = Fix(
        "Give the slowest operator in ds.stats() more tasks or CPUs, or materialize() what is not random; "
        f"if the waits come in bursts, prefetch_batches={DEEPER * (ahead or 1)}."
    )
    evidence = [f"A pull waits {duration(float(waits.mean()))} for Ray's own tasks, which are not recorded."]
    title = f"The {loader.name} loader gives batches more slowly than the model takes them"
    return dataclasses.replace(claim, cause="sample_io", title=title, evidence=evidence, fix=fix)
