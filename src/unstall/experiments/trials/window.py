"""Which steps of a short run stand for the whole job, and how long they took."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.loop.work import finished_at, work_of
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before
from unstall.timeline.codes import Category
from unstall.timeline.table import Array

TIMED_S = 4.0  # of the loop in each run, unless a period or the fewest steps take longer
LONGEST_WHOLE_S = 10.0  # a job with a shorter loop is run to its end
FEWEST_STEPS, FEWEST_WARMUP_STEPS = 20, 2
_WARMUP_SHARE = 0.1


@dataclass(frozen=True)
class Window:
    """Training steps from `warmup` until `steps` are timed."""

    warmup: int
    steps: int
    period: int | None = None  # from one epoch, evaluation or save to the next; the window holds whole ones
    is_whole: bool = False  # it reaches the end of the job


def training_steps(job: Job) -> int:
    return int(work_of(job.lead).steps.sum())


def window_of(job: Job, ended_by_itself: bool) -> Window:
    """From a first run of it."""
    rank, count = job.lead, training_steps(job)
    period, step_s = period_of(rank), float(np.median(rank.steps.usual.seconds))
    wanted = max(
        min(FEWEST_STEPS, count), round(TIMED_S / step_s) if period is None else round(TIMED_S * count / rank.loop_s)
    )
    unit = period or max(1, round(count / max(1, rank.updates))) * bool(rank.updates) or 1
    warmup = max(FEWEST_WARMUP_STEPS, round(_WARMUP_SHARE * wanted))
    steps = warmup + unit * max(1, round(wanted / unit))
    if ended_by_itself and (rank.loop_s <= LONGEST_WHOLE_S or steps >= count):
        # It stops just short of the end, so that the final save and test are not waited for.
        return Window(min(max(FEWEST_WARMUP_STEPS, count // 20), count // 3), count - 1, period, is_whole=True)
    return Window(warmup, steps, period)


def period_of(rank: Rank) -> int | None:
    """In training steps, that of whatever interrupts training most rarely. None if nothing was seen to."""
    ends = rank.steps.end[work_of(rank).steps]
    periods = []
    for instants in _interruptions(rank):
        after = np.unique(count_before(ends, instants, or_at=True))
        if len(after := after[(after > 0) & (after < len(ends))]):
            periods.append(int(np.median(np.diff(after))) if len(after) > 1 else int(after[0]))
    return max(periods, default=None)


def _interruptions(rank: Rank) -> Iterator[Array]:
    yield rank.steps.time[~work_of(rank).steps]
    yield rank.spans.start[spans_in(rank.spans, Category.checkpoint)]
    yield from (loader.epochs.start for loader in rank.loaders if not loader.is_inner)


@dataclass(frozen=True)
class Pace:
    """Seconds for one unit of training work."""

    step: float
    sample: float | None
    steps: int  # that were timed
    warmup_s: float


def pace_of(job: Job, window: Window) -> Pace | None:
    """The mean over ranks. None if too few steps were taken."""
    paces = [pace for rank in job.detailed if (pace := _pace(rank, window))]
    if not paces:
        return None
    samples = [pace.sample for pace in paces if pace.sample]
    step, warmup_s = np.mean([(pace.step, pace.warmup_s) for pace in paces], axis=0).tolist()
    return Pace(step, float(np.mean(samples)) if samples else None, paces[0].steps, warmup_s)


def _pace(rank: Rank, window: Window) -> Pace | None:
    work = work_of(rank)
    trained = np.flatnonzero(work.steps)[: window.steps]
    if len(timed := trained[max(1, window.warmup) :]) == 0:
        return None
    start = finished_at(rank, int(trained[-len(timed) - 1]))
    seconds = finished_at(rank, int(timed[-1])) - start
    if window.is_whole:  # a loader's first epoch begins like the others, and then weighs as much as it will in the job
        boundaries = rank.spans[spans_in(rank.spans, Category.epoch_boundary)]
        seconds += float(boundaries.lost[boundaries.end <= start].sum()) * len(timed) / len(trained)
    samples = None if work.samples is None else float(work.samples[timed].sum())
    return Pace(seconds / len(timed), seconds / samples if samples else None, len(timed), start - rank.start)
