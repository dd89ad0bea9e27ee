"""The trainer waits for a thread that pulls from a loader ahead of it, and that loader does not keep up."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from unstall.analysis.arrays import is_among, sum_by
from unstall.analysis.ledger import LOADING, Bucket
from unstall.analysis.lines import wait_profile
from unstall.analysis.loaders import Loader
from unstall.analysis.stacks import Profile, StackBook
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.effects import edit_first, obstacle_to
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.inquiry import Inquiry
from unstall.store.columns import Array
from unstall.wording import duration

# A wait was for a pull if it ends this soon after that pull does.
HAND_OVER_S = 0.01
# For each cause: the parts of a pull, what is said of the loader, and the fix.
_CAUSES = {
    "worker_startup": (("starting", "teardown"), "starts its workers again and again", "persistent_workers=True"),
    "epoch_tail": (("tail",), "is slow to end each epoch", "Do not wait at this line."),
    "sampler": (("sampler",), "has a slow sampler", "Work the order out once, before training."),
    "handoff": (("handoff",), "is slow to hand batches over", "Pack each batch into a few small tensors."),
    "collate": (("collating",), "is slow to collate", "Vectorise it."),
    "sample_io": (("sampling",), "waits for I/O", "Copy the data to a local disk."),
    "sample_cpu": (("sampling",), "spends too much CPU on samples", "Make this line cheaper."),
}
_HELPED_BY_WORKERS = {"collate": ", if cores are free", "sample_cpu": ", if cores are free", "sample_io": ""}


def behind_a_thread(inquiry: Inquiry) -> Iterator[Claim]:
    """The replay has no such thread, so the wait is shared out as the pulls' time was, and the range is wide."""
    trainer = inquiry.trainer
    for loader in trainer.loaders:
        if (
            len(loader.made)
            and len(loader.pulls)
            and not (loader.pulls.nested | (loader.pulls.thread == trainer.thread)).any()
        ):
            segment, waited = _waits_for(trainer, loader)
            wanted = sum_by(segment, waited, len(trainer.timeline))
            if (taken := float(inquiry.claim(wanted).lost.sum())) > 0:
                pulls = loader.pulls.replace(lost=waited * taken / waited.sum())
                yield from _claims(inquiry, dataclasses.replace(loader, pulls=pulls))


def _waits_for(trainer: Trainer, loader: Loader) -> tuple[Array, Array]:
    """For each pull, the segment in which it ended, and how long the trainer was waiting for it there."""
    pulls = loader.pulls
    segment = (np.searchsorted(trainer.timeline.start, pulls.end) - 1).clip(min=0)
    rows = trainer.timeline[segment]
    is_wait = is_among(rows.bucket, (Bucket.other, *LOADING)) & (rows.end - pulls.end <= HAND_OVER_S)
    return segment, (pulls.end - np.maximum(pulls.start, rows.start)).clip(min=0) * is_wait


def _safe(trainer: Trainer, loader: Loader, cause: str, fix: Fix) -> Fix:
    workers = loader.settings.num_workers
    if cause == "worker_startup" and (obstacle := obstacle_to(trainer, loader, persistent_workers=True)):
        return edit_first(obstacle)
    if cause in _HELPED_BY_WORKERS and not obstacle_to(trainer, loader, num_workers=workers + 1):
        return dataclasses.replace(fix, text=f"{fix.text} Or add workers{_HELPED_BY_WORKERS[cause]}.")
    return fix


def _claims(inquiry: Inquiry, loader: Loader) -> Iterator[Claim]:
    made, trainer = loader.made, inquiry.trainer
    pulling = dataclasses.replace(trainer, stacks=StackBook(trainer.logs, int(loader.pulls.thread[-1])))
    making = float((made.end - made.start).sum())
    blocked = float(np.nansum(made.blocked)) / making
    for cause, (parts, fault, fix) in _CAUSES.items():
        share = {"sample_io": blocked, "sample_cpu": 1 - blocked}.get(cause, 1.0)
        lost = share * sum(float(loader.lost_in(part).sum()) for part in parts)
        if cause != "worker_startup" or len(loader.epochs) > 1:
            yield Claim(
                cause,
                f"The {loader.name} loader, behind a prefetching thread, {fault}",
                lost,
                Profile(wait_profile(pulling, loader, part, loader.lost_in(part)) for part in parts),
                [f"A batch takes {duration(making / len(made))} to make, and the thread's queue runs dry."],
                _safe(trainer, loader, cause, Fix(fix, inquiry.gain_from_removing(lost, 0.3))),
                loader.name,
                loader.settings.id,
            )
