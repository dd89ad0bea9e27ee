"""The causes that recordings have too, from what a profiler trace tells of them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.devices.calls import idle_profile, pauses
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.causes.launches import named_calls
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion, SpanLosses
from unstall.messages import message
from unstall.simulation.launches import Edit
from unstall.timeline.arrays import count_before, is_among, sum_by
from unstall.timeline.codes import Category
from unstall.timeline.intervals import overlap, union
from unstall.timeline.traced import CallKind


def loader_waits(context: RankContext) -> Iterator[Attribution]:
    """A trace tells only whether a loader has workers."""
    rank, replay = context.rank, context.launches
    if (traced := rank.timeline.traced) is None:
        return
    for has_workers in (False, True):
        calls = traced.next_calls[traced.next_calls.has_workers == has_workers]
        waits = union(calls)
        is_waiting = (rank.spans.category == Category.input) & (overlap(rank.spans, waits) > 0)
        if not (spans := context.remainder.up_to(context.left_to_host() * is_waiting)):
            continue
        shares = (1 - left for left in thresholds.LEFT_WITH_WORKERS)
        savings = [replay.saving(Edit([(waits, share)])) if replay else share * spans.total for share in shares]
        cost = message("trace.batch_wait", seconds=float(calls.seconds.mean()))
        if has_workers:
            cause, title, evidence = "input", message("trace.input_title"), [cost]
            fix = Fix(message("trace.input_fix"), context.at_most(max(savings)))
        else:
            cause, title = "no_workers", message("no_workers.title", loader=message("trace.loader"))
            evidence = [cost, *named_calls(rank, Category.input)]
            fix = Fix(message("trace.no_workers_fix"), context.between(*savings), [message("trace.check_dataset")])
        yield Attribution(cause, title, spans.total, Portion(spans), idle_profile(rank, Category.input), evidence, fix)


def loop_code(context: RankContext) -> Iterator[Attribution]:
    rank = context.rank
    if rank.timeline.traced is None or not rank.has_model:
        return
    spans = context.remainder.up_to(context.left_to_host() * (rank.spans.category == Category.other))
    if context.is_worth_saying(lost := spans.total):
        evidence = [message("loop_code.cost", seconds=lost / max(1, len(rank.steps)))]
        evidence += named_calls(rank, Category.other)
        fix, profile = Fix(message("trace.loop_code_fix"), context.at_most(lost)), idle_profile(rank, Category.other)
        yield Attribution("loop_code", message("loop_code.title"), lost, Portion(spans), profile, evidence, fix)


def setting_up(context: RankContext) -> tuple[SpanLosses, Profile]:
    """Pauses in the first step that no later step has: kernels are loaded, memory reserved and algorithms chosen."""
    rank, traced = context.rank, context.rank.timeline.traced
    if traced is None or not len(traced.steps) or not len(long := pauses(rank)):
        return SpanLosses.of(), Profile()
    calls, step = traced.calls, count_before(traced.steps.end, long.start, or_at=True)
    by_step = sum_by(step, long.seconds, len(traced.steps) + 1)[:-1]
    first = long[step == 0]
    if len(by_step) == 1:  # with no step to compare, a pause counts only where it has a call that sets the device up
        is_setup = calls.kind == int(CallKind.SETUP)
        is_launch = is_among(calls.kind, (CallKind.LAUNCH, CallKind.RUNTIME))
        setups = union(calls[is_setup | (is_launch & (overlap(calls, first) >= thresholds.SLOW_LAUNCH_S))])
        first = first[overlap(first, setups) > 0]
    elif by_step[0] <= thresholds.OUTLIER_TIMES_TYPICAL * by_step[1:].max():
        first = first[:0]
    spans = context.remainder.up_to(np.minimum(context.left_to_host(), overlap(rank.spans, first)))
    return spans, idle_profile(rank, within=first)
