"""Threads that fetch ahead of the loop: the waits for one that does not keep up, and where adding one helps."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator

import numpy as np

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.lines import wait_profile
from unstall.analysis.stacks.profile import Profile, SampledStacks
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.causes import warmup
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion, SpanLosses
from unstall.diagnosis.settings import edit_first, for_loader, obstacle_to
from unstall.messages import message
from unstall.settings import Setting
from unstall.timeline.arrays import is_among, sum_by
from unstall.timeline.codes import LOADER_CATEGORIES, Category, Stage
from unstall.timeline.stacks import Stack
from unstall.timeline.table import Array

# The parts of a `next()` call that each cause answers for.
_PARTS = {
    "worker_startup": ("starting", "teardown"),
    "epoch_tail": ("tail",),
    "sampler": ("sampler",),
    "handoff": ("handoff",),
    "collate": ("collating",),
    "sample_io": ("sampling",),
    "sample_cpu": ("sampling",),
}
_DRAWS_FROM_TORCH = re.compile(r"\btorch\.(rand|bernoulli|multinomial|normal)|dropout\w*\(")
_DRAWS_FROM_PYTHON_OR_NUMPY = re.compile(r"(?<![\w.])((np|numpy)\.)?random\.(?!default_rng)[a-z_]+\(")


def prefetch_helps_across_epochs(rank: Rank, loader: Loader) -> bool:
    """Starting an epoch draws from torch's generator, so it must wait for steps that draw from it too."""
    return loader.settings.num_workers > 0 and not _steps_draw(rank)


def draws_globally(rank: Rank, stacks: Iterable[Stack]) -> bool:
    """Whether this loading code was seen to draw from a generator at which `Prefetch` must wait for the loop."""
    sources = {line.source for stack in stacks for line in stack}
    if any(map(_DRAWS_FROM_PYTHON_OR_NUMPY.search, sources)):
        return True
    return any(map(_DRAWS_FROM_TORCH.search, sources)) and _steps_draw(rank)


def _steps_draw(rank: Rank) -> bool:
    """From torch's CPU generator, as far as the sampled lines show."""
    if rank.device != "cpu":
        return False
    numbers = np.unique(rank.sampled.stack[~is_among(rank.sampled.stage, Stage.OF_LOADERS)]).tolist()
    lines = {line for number in numbers for line in rank.stacks.stack(number)}
    return any(line.function.startswith("dropout") or _DRAWS_FROM_TORCH.search(line.source) for line in lines)


def behind_a_thread(context: RankContext) -> Iterator[Attribution]:
    """The replay has no such thread, so the wait is shared out as the time of the thread's `next()` calls was."""
    rank = context.rank
    for loader in rank.loaders:
        calls = loader.next_calls
        if len(loader.fetched) and len(calls) and not (calls.nested | (calls.thread == rank.timeline.thread)).any():
            span, waited = _waits_for(rank, loader)
            if (waits := context.remainder.up_to(sum_by(span, waited, len(rank.spans)))).total > 0:
                charged = calls.replace(lost=waited * waits.total / waited.sum())
                yield from _shared_out(context, dataclasses.replace(loader, next_calls=charged), waits)


def _waits_for(rank: Rank, loader: Loader) -> tuple[Array, Array]:
    """For each `next()` call, the span in which it ended, and how long the loop was waiting for it there."""
    calls = loader.next_calls
    span = (np.searchsorted(rank.spans.start, calls.end) - 1).clip(min=0)
    rows = rank.spans[span]
    is_wait = is_among(rows.category, (Category.other, *LOADER_CATEGORIES))
    is_wait &= rows.end - calls.end <= thresholds.HAND_OVER_S
    return span, (calls.end - np.maximum(calls.start, rows.start)).clip(min=0) * is_wait


def _shared_out(context: RankContext, loader: Loader, waits: SpanLosses) -> Iterator[Attribution]:
    fetched, rank = loader.fetched, context.rank
    of_thread = dataclasses.replace(rank, stacks=SampledStacks(rank.timeline, int(loader.next_calls.thread[-1])))
    fetching = float((fetched.end - fetched.start).sum())
    blocked = float(np.nansum(fetched.blocked)) / fetching
    for cause, parts in _PARTS.items():
        share = {"sample_io": blocked, "sample_cpu": 1 - blocked}.get(cause, 1.0)
        lost = share * sum(float(loader.lost_in(part).sum()) for part in parts)
        title = message("behind_a_thread.title", name=loader.name, cause=cause)
        spans = waits.replace(lost=waits.lost * lost / waits.total)
        profile = Profile(wait_profile(of_thread, loader, part, loader.lost_in(part)) for part in parts)
        if cause == "worker_startup" and len(loader.epochs) == 1:
            yield warmup.paid_once(context, [warmup.of_loader(loader, lost, profile, spans)], loader.settings.id)
            continue
        yield Attribution(
            cause,
            title,
            lost,
            Portion(spans),
            profile,
            [message("behind_a_thread.cost", seconds=fetching / len(fetched))],
            _fix(rank, loader, cause, context.at_most(lost)),
            loader.name,
            loader.settings.id,
        )


def _fix(rank: Rank, loader: Loader, cause: str, gain: Gain) -> Fix:
    if cause == "worker_startup":
        if obstacle := obstacle_to(rank, loader, persistent_workers=True):
            return edit_first(obstacle)
        settings = [Setting("persistent_workers", True)]
        applied = [] if loader.settings.is_rebuilt else for_loader(rank, loader, settings)
        return Fix(message("fix.settings", settings=settings), gain, [message("effect.seeded_once")], applied)
    advice = message("behind_a_thread.fix", cause=cause)
    can_add = not obstacle_to(rank, loader, num_workers=loader.settings.num_workers + 1)
    if can_add and cause in ("collate", "sample_io", "sample_cpu"):
        more = message("behind_a_thread.workers" if cause == "sample_io" else "behind_a_thread.workers_on_cores")
        advice = message("fix.all", parts=[advice, more])
    return Fix(advice, gain)
