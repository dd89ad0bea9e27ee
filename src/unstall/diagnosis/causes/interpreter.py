"""Python itself stops the loop: the collector, the GIL, or torch.compile compiling again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from unstall.analysis.ledger import Bucket
from unstall.analysis.lines import call_profile, collection_profile, gil_holders
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.inquiry import Inquiry
from unstall.store import notes
from unstall.store.tables import COLLECTIONS
from unstall.timeline.codes import Activity
from unstall.wording import counted, duration, percent

GUARDS_NAMED = 3


def gil_contention(inquiry: Inquiry) -> Iterator[Claim]:
    trainer = inquiry.trainer
    lost = float(inquiry.claim(trainer.timeline.gil).lost.sum())
    yield Claim(
        "gil_contention",
        "Another thread of the training process holds the GIL",
        lost,
        gil_holders(trainer, lost),
        [f"The training thread was waiting for the GIL {percent(lost / trainer.loop_s)} of the time."],
        Fix(
            "Move that thread's work to a process (a DataLoader worker, or multiprocessing), or do it less often.",
            inquiry.gain_from_removing(lost, 0.7),
        ),
    )


def gc(inquiry: Inquiry) -> Iterator[Claim]:
    trainer = inquiry.trainer
    pauses = inquiry.claim_bucket(Bucket.gc)
    if not len(pauses):
        return
    lost, rows = float(pauses.lost.sum()), trainer.log.rows(COLLECTIONS)
    rows = rows[(rows.end > trainer.start) & (rows.start < trainer.end)]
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
        f"{counted(len(trainer.steps), 'step')}; the longest took {duration(float(leading.max()))}."
    ]
    cost = "Reference cycles, and any tensors in them, stay in memory until the next collection."
    profile = collection_profile(trainer, pauses)
    yield Claim("gc", title, lost, profile, evidence, Fix(fix, inquiry.gain_from_removing(lost), side_effects=[cost]))


def recompile(inquiry: Inquiry) -> Iterator[Claim]:
    """A step in which no guard failed compiles new code: the first step, or the first of an evaluation."""
    trainer, timeline = inquiry.trainer, inquiry.trainer.timeline
    failures = trainer.log.notes(notes.Recompile)
    is_compile = timeline.bucket == Bucket.compile
    if not failures or not is_compile.any():
        return
    step = np.searchsorted(trainer.steps.end, timeline.start, side="right")
    with_failure = np.searchsorted(trainer.steps.end, [note.time * 1e-9 for note in failures])
    compiles = inquiry.claim(timeline.lost * (is_compile & np.isin(step, with_failure) & (step > step[is_compile][0])))
    lost = float(compiles.lost.sum())
    guards = Counter(f"{note.function}(): {note.guard}" for note in failures)
    yield Claim(
        "recompile",
        "torch.compile compiles again and again",
        lost,
        call_profile(trainer, compiles, Activity.COMPILE),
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
