"""Words a fix in the terms of the framework that made the loader, or of the library that streams its data."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from unstall.analysis.loaders import Loader
from unstall.analysis.storage import storage_of
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.finding import Claim, Fix
from unstall.wording import counted, duration, size

_TRAINER_ARGUMENT = re.compile(r"\b(num_workers|prefetch_factor|persistent_workers|pin_memory|in_order)\b")
_AT_BOUNDARY = ("worker_startup", "epoch_refill", "epoch_tail")
_NEEDS_MORE_HANDS = ("no_workers", "sample_cpu", "sample_io", "collate")
_LIGHTNING_SAVES = "Save 10 times less often (ModelCheckpoint's every_n_train_steps), or AsyncCheckpointIO."
_SAVE_LESS_OFTEN = {
    "lightning": _LIGHTNING_SAVES,
    "pytorch_lightning": _LIGHTNING_SAVES,
    "transformers": "Save 10 times less often: Trainer takes that from TrainingArguments(save_steps=...).",
}
_DEEPER = 4
_SMALLEST_MOUNT_SHARE = 0.25


def reworded(claim: Claim, trainer: Trainer) -> Claim:
    loader = next((loader for loader in trainer.loaders if loader.settings.id == claim.loader_id), None)
    if loader is None:
        return _for_saving(claim) if claim.cause == "checkpoint" else claim
    if (library := _LIBRARIES.get(loader.settings.library)) is not None:
        claim = library(claim, loader, trainer)
    claim = _for_lightning(_for_accelerate(claim, loader, trainer), loader)
    return _for_trainer(claim, loader) if _is_made_by_trainer(loader) else claim


def _with_fix(claim: Claim, text: str, *evidence: str, **changes: Any) -> Claim:
    fix = dataclasses.replace(claim.fix, text=text, **changes)
    return dataclasses.replace(claim, evidence=[*claim.evidence, *evidence], fix=fix)


def _and_also(claim: Claim, advice: str, *evidence: str) -> Claim:
    return _with_fix(claim, f"{claim.fix.text.rstrip('.')}. {advice}", *evidence)


def _for_saving(claim: Claim) -> Claim:
    packages = {
        part
        for hot in claim.profile.hottest()[:1]
        for line in hot.stack
        if not line.is_users
        for part in PurePath(line.file).parts
    }
    text = next((text for package, text in _SAVE_LESS_OFTEN.items() if package in packages), None)
    return _with_fix(claim, text) if text else claim


def _is_about_rebuilding(claim: Claim, loader: Loader) -> bool:
    return claim.cause == "worker_startup" and loader.settings.is_rebuilt


def _is_made_by_trainer(loader: Loader) -> bool:
    """A subclass that makes its own DataLoader does not read Trainer's arguments."""
    makers = (PurePath(line.file).parts[-2:] for line in loader.created_at if line.function != "__init__")
    return next(makers, None) == ("transformers", "trainer.py")


def _for_trainer(claim: Claim, loader: Loader) -> Claim:
    if _is_about_rebuilding(claim, loader):
        return _with_fix(claim, "TrainingArguments(dataloader_persistent_workers=True), which also keeps the loader.")
    if claim.cause == "row_overhead":
        return _with_fix(claim, "Give the dataset a __getitems__(indices) that reads a whole batch at once.")
    text = _TRAINER_ARGUMENT.sub(r"dataloader_\1", claim.fix.text).replace("collate_fn", "data_collator")
    return _with_fix(claim, re.sub(r"^(dataloader_\w+=\w+(, dataloader_\w+=\w+)*)", r"TrainingArguments(\1)", text))


def _for_lightning(claim: Claim, loader: Loader) -> Claim:
    packages = {part for line in loader.created_at if not line.is_users for part in PurePath(line.file).parts}
    if not _is_about_rebuilding(claim, loader) or packages.isdisjoint(("lightning", "pytorch_lightning")):
        return claim
    return _with_fix(claim, "Trainer(reload_dataloaders_every_n_epochs=0), and persistent_workers=True in the loader.")


def _for_accelerate(claim: Claim, loader: Loader, trainer: Trainer) -> Claim:
    dealing, ranks = loader.settings.accelerate, trainer.world_size
    if dealing is None or ranks == 1 or claim.cause not in _NEEDS_MORE_HANDS:
        return claim
    if dealing == "shard":
        evidence = f"Accelerate has each rank read all the samples, and keep one in {ranks}."
        return _and_also(claim, "Or split the data by rank yourself, and leave this loader out of prepare().", evidence)
    setting = (
        'accelerator_config={"dispatch_batches": False}'
        if _is_made_by_trainer(loader)
        else "DataLoaderConfiguration(dispatch_batches=False)"
    )
    evidence = f"Rank 0 alone loads for all {ranks} ranks, as Accelerate has it do for an iterable dataset."
    return _and_also(claim, f"Or let each rank load its own shards: {setting}", evidence)


def _for_streaming(claim: Claim, loader: Loader, trainer: Trainer) -> Claim:
    if claim.cause in ("epoch_refill", "worker_startup"):
        claim = _for_an_empty_start(claim, loader)
    elif claim.cause == "epoch_tail" and "__iter__" in _streaming_functions(claim):
        text = "It waits for its look-ahead thread: upgrade mosaicml-streaming, whose 0.13 ends that with the epoch."
        claim = _with_fix(claim, text)
    elif claim.cause in ("sample_io", "slow_outliers", "no_workers"):
        claim = _for_slow_shards(claim, loader, trainer)
    if claim.cause in _AT_BOUNDARY and (count := _interleaved_with(loader, trainer)) > 1:
        advice = f"Also, one StreamingDataset(streams=[...]) in place of the {count} loaders has one start to wait for."
        claim = _and_also(claim, advice)
    return claim


def _for_an_empty_start(claim: Claim, loader: Loader) -> Claim:
    limit, nbytes = _cache_and_data(loader)
    longer = "an epoch_size of several passes over the data"
    if limit >= nbytes or not _is_downloading(claim):
        if claim.cause == "worker_startup":
            return claim
        return _with_fix(claim, f"Set {longer}.", side_effects=["What is done once an epoch is then done less often."])
    text = f"Raise cache_limit above {size(nbytes)}, or leave it out; with no room for that, set {longer}."
    evidence = (
        f"Its shards take {size(nbytes)} and cache_limit is {size(limit)}, so each epoch begins by downloading shards "
        "that were evicted. predownload does not reach into the next epoch."
    )
    effect = f"The `local` folder then holds up to {size(nbytes)} on each host."
    if claim.cause == "worker_startup":
        text = f"{text} Keep the workers as well: persistent_workers=True"
        return _with_fix(claim, text, evidence, settings=[], side_effects=[effect, *claim.fix.side_effects])
    return _with_fix(claim, text, evidence, side_effects=[effect])


def _for_slow_shards(claim: Claim, loader: Loader, trainer: Trainer) -> Claim:
    for place in storage_of(trainer, loader).places:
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
    advice = f"StreamingDataset(predownload={_DEEPER * ahead}) starts each download sooner."
    if limit < nbytes and len(loader.epochs) > 1:
        advice += f" Raise cache_limit with it: above {size(nbytes)}, only the first epoch downloads."
    evidence = f"It waits for shards to arrive, and each worker downloads {counted(ahead, 'sample')} ahead."
    if claim.fix.settings:
        return _with_fix(claim, f"{claim.fix.text.partition('; or')[0]}; or: {advice}", evidence)
    return _with_fix(claim, advice, evidence, gain=None, side_effects=[])


def _cache_and_data(loader: Loader) -> tuple[int, int]:
    """In bytes; both are 0 where nothing is ever evicted."""
    facts = loader.settings.library_facts
    return (facts.get("cache_limit") or 0, facts.get("bytes") or 0) if facts.get("has_remote") else (0, 0)


def _streaming_functions(claim: Claim) -> set[str]:
    stack = [line for hot in claim.profile.hottest()[:1] for line in hot.stack]
    return {line.function for line in stack if "streaming" in PurePath(line.file).parts and not line.is_users}


def _is_downloading(claim: Claim) -> bool:
    return not _streaming_functions(claim).isdisjoint(("_each_sample_id", "prepare_shard"))


def _interleaved_with(loader: Loader, trainer: Trainer) -> int:
    """How many streaming loaders are trained on during an epoch of this one, itself included."""
    start, end = loader.epochs.start[0], loader.epochs.last_pull[0]
    return sum(
        each.settings.library == "streaming"
        and trainer.trains_on(each)
        and bool(((each.pulls.end >= start) & (each.pulls.end <= end)).any())
        for each in trainer.loaders
    )


def _for_datasets(claim: Claim, loader: Loader, trainer: Trainer) -> Claim:
    readers = loader.settings.num_workers * trainer.world_size
    if claim.cause == "idle_workers":
        text = f"Write the data as a multiple of {readers} files, or use to_iterable_dataset(num_shards={readers})."
        return _with_fix(claim, text, *_about_shards(loader))
    if claim.cause == "epoch_refill":
        return _with_fix(claim, "Lower shuffle(buffer_size=...), or make one epoch of several passes with repeat().")
    return claim


def _for_webdataset(claim: Claim, loader: Loader, trainer: Trainer) -> Claim:
    if claim.cause == "idle_workers":
        text = f"Write a multiple of {loader.settings.num_workers * trainer.world_size} shards of like size"
        return _with_fix(claim, f"{text}, or use resampled=True with with_epoch().", *_about_shards(loader))
    if claim.cause == "epoch_refill":
        return _with_fix(claim, "Lower shuffle(initial=...), or keep one iterator over resampled=True for all epochs.")
    if claim.cause == "sample_io":
        return _with_fix(claim, re.sub(r"unstall\.pipeline\.\w+\(.*?\)", "WebDataset(cache_dir=...)", claim.fix.text))
    return claim


def _about_shards(loader: Loader) -> list[str]:
    shards = loader.settings.library_facts.get("shards")
    return [f"The dataset has {counted(shards, 'shard')}, and each goes to one worker."] if shards else []


def _for_ray(claim: Claim, loader: Loader, trainer: Trainer) -> Claim:
    """Ray's tasks are not recorded, so what they do with the time, and what a fix will give, is unknown."""
    if claim.cause == "epoch_refill":
        text = "Call materialize() after the steps that are not random, so that they do not run again at every epoch."
        text += " Lower local_shuffle_buffer_size." * bool(
            loader.settings.library_facts.get("local_shuffle_buffer_size")
        )
        return _with_fix(claim, text, side_effects=["The data is then kept in Ray's object store, or spilled to disk."])
    if claim.cause not in (*_NEEDS_MORE_HANDS, "row_overhead"):
        return claim
    waits, ahead = loader.delivered.end - loader.delivered.start, loader.settings.library_facts.get("prefetch_batches")
    fix = Fix(
        "Give the slowest operator in ds.stats() more tasks or CPUs, or materialize() what is not random; "
        f"if the waits come in bursts, prefetch_batches={_DEEPER * (ahead or 1)}."
    )
    evidence = [f"A pull waits {duration(float(waits.mean()))} for Ray's own tasks, which are not recorded."]
    title = f"The {loader.name} loader gives batches more slowly than the model takes them"
    return dataclasses.replace(claim, cause="sample_io", title=title, evidence=evidence, fix=fix)


_LIBRARIES: dict[str | None, Callable[[Claim, Loader, Trainer], Claim]] = {
    "streaming": _for_streaming,
    "datasets": _for_datasets,
    "webdataset": _for_webdataset,
    "ray": _for_ray,
}
