"""What is paid once inside the loop: the first start of workers, the first compile, and a slow first step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.stacks.lines import call_profile, starting_profile, wait_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.causes import traced
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion, SpanLosses
from unstall.messages import Message, message
from unstall.timeline.arrays import count_before, is_among, sums_between
from unstall.timeline.codes import LOADER_CATEGORIES, MODEL_CATEGORIES, Activity, Category, Outcome


@dataclass(frozen=True, eq=False)
class PaidOnce:
    seconds: float
    what: Message
    advice: Message
    profile: Profile
    spans: SpanLosses = field(default_factory=SpanLosses.of)  # the rest of its time is in the loaders' categories
    loader: str | None = None


def warmup(context: RankContext) -> Iterator[Attribution]:
    parts = list(_first_compiles(context))
    timeline = context.rank.timeline
    # A trace, a live window and a run past its cap all begin in the middle of the loop.
    if timeline.traced is None and timeline.known_from == -np.inf:
        parts += [*_first_batches(context), *_first_steps(context)]
    spans, profile = traced.setting_up(context)
    if spans:
        what = message("trace.setting_up", seconds=spans.total)
        parts.append(PaidOnce(spans.total, what, message("trace.skip_first_steps"), profile, spans))
    if parts:
        yield paid_once(context, parts)


def paid_once(context: RankContext, parts: Sequence[PaidOnce], loader_id: int | None = None) -> Attribution:
    parts = sorted(parts, key=lambda part: -part.seconds)
    lost, loop_s, largest = sum(part.seconds for part in parts), context.rank.loop_s, parts[0]
    named = [part.what for part in parts if part.seconds >= thresholds.NAMED_START_SHARE * lost]
    return Attribution(
        "warmup",
        message("warmup.title"),
        lost,
        Portion(SpanLosses.join(part.spans for part in parts), LOADER_CATEGORIES),
        largest.profile,
        [*named, message("warmup.longer_run", share=lost / (lost + 10 * max(0.0, loop_s - lost)))],
        Fix(largest.advice, context.at_most(largest.seconds)),
        largest.loader,
        loader_id,
        is_paid_once=True,
    )


def of_loader(loader: Loader, seconds: float, profile: Profile, spans: SpanLosses | None = None) -> PaidOnce:
    if not loader.worker_count:
        what, advice = message("warmup.first_batch", name=loader.name, seconds=seconds), message("warmup.prepare_ahead")
    else:
        what = message("warmup.workers", name=loader.name, seconds=seconds)
        forks = loader.settings.start_method in ("fork", None)
        advice = message("warmup.lighter_workers" if forks else "warmup.smaller_pickle")
    return PaidOnce(seconds, what, advice, profile, spans or SpanLosses.of(), loader.name)


def _first_batches(context: RankContext) -> Iterator[PaidOnce]:
    """Each loader's wait at its first start, beyond its usual one, and at its workers' last exit."""
    rank, left = context.rank, context.remainder.total(*LOADER_CATEGORIES)
    for loader in sorted(rank.loaders, key=lambda each: -each.lost_s):
        calls, epochs = loader.next_calls, loader.epochs
        is_first = (calls.epoch == 0) & calls.at_boundary & (calls.outcome == Outcome.BATCH)
        later = calls.lost[~calls.at_boundary]
        waited = max(0.0, float(calls.lost[is_first].sum() - is_first.sum() * (later.mean() if len(later) else 0)))
        teardowns, last = loader.teardowns, len(epochs) - 1
        exiting = float(teardowns.lost[teardowns.epoch == last].sum())
        exiting += float(loader.lost_in("teardown")[calls.epoch == last].sum())
        if (seconds := min(left, float(epochs.lost[0]) + waited + exiting)) <= 0:
            continue
        left -= seconds
        opening = epochs.lost * (np.arange(len(epochs)) == 0)
        waits = (wait_profile(rank, loader, each, loader.lost_in(each) * is_first) for each in ("starting", "sampling"))
        inside, launching = Profile(waits), rank.stacks.at_calls(epochs.stack, opening)
        if loader.settings.start_method not in ("fork", None):  # iter() then waits for the worker to read its dataset
            inside = Profile([inside, starting_profile(rank, loader, opening)])
        is_users = any(hot.where.is_users for hot in inside.hottest()[:1])
        yield of_loader(loader, seconds, inside if is_users and inside.total > launching.total / 2 else launching)


def _first_compiles(context: RankContext) -> Iterator[PaidOnce]:
    """All that `recompile` has left."""
    if compiles := context.remainder.in_category(Category.compile):
        what = message("warmup.compile", seconds=compiles.total)
        profile = call_profile(context.rank, compiles, compiles.lost, Activity.COMPILE)
        yield PaidOnce(compiles.total, what, message("warmup.keep_compile_cache"), profile, compiles)


def _first_steps(context: RankContext) -> Iterator[PaidOnce]:
    """What is lost around the first step and the first training step, beyond any other: something loads lazily."""
    rank, steps = context.rank, context.rank.steps
    if not rank.has_model or len(steps) < thresholds.FEWEST_STEPS:
        return
    seconds = context.remainder.seconds * is_among(rank.spans.category, (Category.other, *MODEL_CATEGORIES))
    bounds = np.maximum.accumulate(np.r_[0, count_before(rank.spans.start, steps.time[1:]), len(seconds)])
    trains = int(steps.is_eval.argmin())
    by_step, firsts = sums_between(seconds, bounds), np.unique([0, max(0, trains - 1), trains])
    usual = float(np.delete(by_step, firsts).max())
    for step in firsts[by_step[firsts] > thresholds.OUTLIER_TIMES_TYPICAL * usual].tolist():
        rows = np.arange(bounds[step], bounds[step + 1])
        spans = context.remainder.in_spans(rows, seconds[rows] * (1 - usual / by_step[step]))
        what = message("warmup.first_step", step=step + 1, seconds=spans.total)
        profile = rank.stacks.spread(spans.start, spans.end, spans.lost)
        yield PaidOnce(spans.total, what, message("warmup.prepare_ahead"), profile, spans)
