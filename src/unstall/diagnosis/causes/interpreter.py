"""Python itself stops the loop: the GIL, the collector, or torch.compile compiling again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.stacks.lines import call_profile, collection_profile, gil_holders
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion
from unstall.messages import message
from unstall.settings import Setting
from unstall.timeline.codes import Activity, Category

_GUARDS_NAMED = 3


def gil_contention(context: RankContext) -> Iterator[Attribution]:
    """Only time in which the thread was sampled waiting for the GIL."""
    rank = context.rank
    if waits := context.remainder.up_to(rank.spans.gil):
        yield Attribution(
            "gil_contention",
            message("gil_contention.title"),
            waits.total,
            Portion(waits),
            gil_holders(rank, waits.total),
            [message("gil_contention.share", share=waits.total / rank.loop_s)],
            Fix(message("gil_contention.fix"), context.at_most(waits.total)),
        )


def gc(context: RankContext) -> Iterator[Attribution]:
    rank, rows = context.rank, context.rank.timeline.collections
    if not (pauses := context.remainder.in_category(Category.gc)):
        return
    rows = rows[(rows.end > rank.start) & (rows.start < rank.end)]
    is_forced = rows.seconds[rows.forced].sum() > rows.seconds.sum() / 2
    leading = rows.seconds[rows.forced == is_forced]
    evidence = message(
        "gc.forced_count" if is_forced else "gc.automatic_count",
        collections=len(leading),
        steps=len(rank.steps),
        longest=float(leading.max()),
    )
    yield Attribution(
        "gc",
        message("gc.forced_title" if is_forced else "gc.automatic_title"),
        pauses.total,
        Portion(pauses),
        collection_profile(rank, pauses, pauses.lost),
        [evidence],
        Fix(
            message("gc.forced_fix" if is_forced else "gc.automatic_fix"),
            context.at_most(pauses.total),
            [message("gc.cycles_stay")],
            [Setting("gc_freeze", True)],
        ),
    )


def recompile(context: RankContext) -> Iterator[Attribution]:
    """A step in which no guard failed compiles new code: the first step, or the first of an evaluation."""
    rank, failures = context.rank, context.rank.timeline.recompiles
    if not failures or not len(spans := spans_in(rank.spans, Category.compile)):
        return
    step = np.searchsorted(rank.steps.end, rank.spans.start[spans], side="right")
    with_failure = np.searchsorted(rank.steps.end, [each.time for each in failures])
    is_repeat = (step > step[0]) | (rank.earlier.host_time[Category.compile] > 0)
    compiles = context.remainder.in_spans(spans[np.isin(step, with_failure) & is_repeat])
    guards = Counter((each.function, each.guard) for each in failures).most_common(_GUARDS_NAMED)
    yield Attribution(
        "recompile",
        message("recompile.title"),
        compiles.total,
        Portion(compiles),
        call_profile(rank, compiles, compiles.lost, Activity.COMPILE),
        [
            message("recompile.count", recompiles=len(failures)),
            *(message("recompile.guard", function=function, guard=guard) for (function, guard), _ in guards),
        ],
        Fix(message("recompile.fix"), context.at_most(compiles.total)),
    )
