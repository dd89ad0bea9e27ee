"""Python itself stops the loop: the collector, the GIL, or torch.compile compiling again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from unstall.analysis.stacks.lines import call_profile, collection_profile, gil_holders
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.inquiry import Inquiry
from unstall.timeline.codes import Activity, Category
from unstall.wording import counted, duration, percent

GUARDS_NAMED = 3


def gil_contention(inquiry: Inquiry) -> Iterator[Claim]:
    rank = inquiry.rank
    lost = float(inquiry.claim(rank.spans.gil).lost.sum())
    yield Claim(
        "gil_contention",
        "Another thread of the training process holds the GIL",
        lost,
        gil_holders(rank, lost),
        [f"The training thread was waiting for the GIL {percent(lost / rank.loop_s)} of the time."],
        Fix(
            "Move that thread's work to a process (a DataLoader worker, or multiprocessing), or do it less often.",
            inquiry.gain_from_removing(lost, 0.7),
        ),
    )


def gc(inquiry: Inquiry) -> Iterator[Claim]:
    rank = inquiry.rank
    pauses = inquiry.claim_category(Category.gc)
    if not len(pauses):
        return
    lost, rows = float(pauses.lost.sum()), rank.timeline.collections
    rows = rows[(rows.end > rank.start) & (rows.start < rank.end)]
    seconds = rows.end - rows.start
    is_forced = seconds[rows.forced].sum() > seconds.sum() / 2
    leading = seconds[rows.forced == is_forced]
    if is_forced:
        title = "The loop forces garbage collections"
        fix = "Remove the call, or make it rarer; gc.freeze() after set-up makes each one cheap."
    else:
        title = "The garbage collector pauses the loop"
        fix = "Call gc.freeze() after set-up; or gc.disable(), with gc.collect() every few hundred steps."
    evidence = [
        f"{counted(len(leading), 'forced collection' if is_forced else 'automatic collection')} in "
        f"{counted(len(rank.steps), 'step')}; the longest took {duration(float(leading.max()))}."
    ]
    cost = "Reference cycles, and any tensors in them, stay in memory until the next collection."
    profile = collection_profile(rank, pauses, pauses.lost)
    yield Claim("gc", title, lost, profile, evidence, Fix(fix, inquiry.gain_from_removing(lost), side_effects=[cost]))


def recompile(inquiry: Inquiry) -> Iterator[Claim]:
    """A step in which no guard failed compiles new code: the first step, or the first of an evaluation."""
    rank, spans = inquiry.rank, inquiry.rank.spans
    failures = rank.timeline.recompiles
    is_compile = spans.category == Category.compile
    if not failures or not is_compile.any():
        return
    step = np.searchsorted(rank.steps.end, spans.start, side="right")
    with_failure = np.searchsorted(rank.steps.end, [note.time for note in failures])
    compiles = inquiry.claim(spans.lost * (is_compile & np.isin(step, with_failure) & (step > step[is_compile][0])))
    lost = float(compiles.lost.sum())
    guards = Counter(f"{note.function}(): {note.guard}" for note in failures)
    yield Claim(
        "recompile",
        "torch.compile compiles again and again",
        lost,
        call_profile(rank, compiles, compiles.lost, Activity.COMPILE),
        [
            f"{counted(len(failures), 'recompile')} after the first compile.",
            *(f"Failed guard in {guard}" for guard, _ in guards.most_common(GUARDS_NAMED)),
        ],
        Fix(
            "Keep what the guard checks the same: pad to a few shapes or use torch.compile(dynamic=True), "
            "and pass changing numbers as tensors.",
            inquiry.gain_from_removing(lost, 0.6),
        ),
    )


CAUSES = (gc, recompile)
