"""The trainer waits for a thread that pulls from a loader ahead of it, and that loader does not keep up."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.lines import wait_profile
from unstall.analysis.stacks.profile import Profile, SampledStacks
from unstall.diagnosis.effects import edit_first, obstacle_to
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.inquiry import Inquiry
from unstall.timeline.arrays import is_among, sum_by
from unstall.timeline.codes import LOADER_CATEGORIES, Category
from unstall.timeline.table import Array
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
    rank = inquiry.rank
    for loader in rank.loaders:
        if (
            len(loader.fetched)
            and len(loader.next_calls)
            and not (loader.next_calls.nested | (loader.next_calls.thread == rank.timeline.thread)).any()
        ):
            span, waited = _waits_for(rank, loader)
            wanted = sum_by(span, waited, len(rank.spans))
            if (taken := float(inquiry.claim(wanted).lost.sum())) > 0:
                next_calls = loader.next_calls.replace(lost=waited * taken / waited.sum())
                yield from _claims(inquiry, dataclasses.replace(loader, next_calls=next_calls))


def _waits_for(rank: Rank, loader: Loader) -> tuple[Array, Array]:
    """For each pull, the segment in which it ended, and how long the trainer was waiting for it there."""
    next_calls = loader.next_calls
    span = (np.searchsorted(rank.spans.start, next_calls.end) - 1).clip(min=0)
    rows = rank.spans[span]
    is_wait = is_among(rows.category, (Category.other, *LOADER_CATEGORIES)) & (rows.end - next_calls.end <= HAND_OVER_S)
    return span, (next_calls.end - np.maximum(next_calls.start, rows.start)).clip(min=0) * is_wait


def _safe(rank: Rank, loader: Loader, cause: str, fix: Fix) -> Fix:
    workers = loader.settings.num_workers
    if cause == "worker_startup" and (obstacle := obstacle_to(rank, loader, persistent_workers=True)):
        return edit_first(obstacle)
    if cause in _HELPED_BY_WORKERS and not obstacle_to(rank, loader, num_workers=workers + 1):
        return dataclasses.replace(fix, text=f"{fix.text} Or add workers{_HELPED_BY_WORKERS[cause]}.")
    return fix


def _claims(inquiry: Inquiry, loader: Loader) -> Iterator[Claim]:
    fetched, rank = loader.fetched, inquiry.rank
    pulling = dataclasses.replace(rank, stacks=SampledStacks(rank.timeline, int(loader.next_calls.thread[-1])))
    making = float((fetched.end - fetched.start).sum())
    blocked = float(np.nansum(fetched.blocked)) / making
    for cause, (parts, fault, fix) in _CAUSES.items():
        share = {"sample_io": blocked, "sample_cpu": 1 - blocked}.get(cause, 1.0)
        lost = share * sum(float(loader.lost_in(part).sum()) for part in parts)
        if cause != "worker_startup" or len(loader.epochs) > 1:
            yield Claim(
                cause,
                f"The {loader.name} loader, behind a prefetching thread, {fault}",
                lost,
                Profile(wait_profile(pulling, loader, part, loader.lost_in(part)) for part in parts),
                [f"A batch takes {duration(making / len(fetched))} to make, and the thread's queue runs dry."],
                _safe(rank, loader, cause, Fix(fix, inquiry.gain_from_removing(lost, 0.3))),
                loader.name,
                loader.settings.id,
            )
