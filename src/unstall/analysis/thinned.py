"""The part of a loop that came after the cap on disk, of which there are only totals."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from unstall.analysis.ledger import Bucket, bucket_of
from unstall.store import tables
from unstall.store.columns import Array
from unstall.store.reader import ProcessLog
from unstall.store.tables import FOLDED_SLOTS, PAUSED
from unstall.timeline.codes import Outcome


def _by_bucket() -> Array:
    return np.zeros(len(Bucket))


@dataclass(frozen=True, eq=False)
class Thinned:
    """All zero for a run that stayed under the cap."""

    seconds: float = 0.0
    steps: int = 0
    eval_steps: int = 0
    updates: int = 0
    pulls: int = 0
    ledger: Array = field(default_factory=_by_bucket)
    lost: Array = field(default_factory=_by_bucket)


def is_thinned(log: ProcessLog, thread: int) -> bool:
    return thread in log.threads(tables.FOLDED.kind)


def thinned_after(log: ProcessLog, thread: int, end: float, has_model: bool) -> Thinned:
    """`end` is that of the part recorded in detail."""
    rows = log.rows(tables.FOLDED, thread)
    if not len(rows) or rows.until[-1] <= end:
        return Thinned()
    row = {name: column[-1].item() for name, column in rows.by_name().items()}
    ledger, lost = _by_bucket(), _by_bucket()
    for slot in range(FOLDED_SLOTS):
        bucket = Bucket.gc if slot == PAUSED else bucket_of(slot)
        ledger[bucket] += row[f"spent_{slot}"]
        lost[bucket] += row[f"lost_{slot}"]
    seconds = row["until"] - end
    ledger[Bucket.other] += seconds - ledger.sum()  # around a step that was marked by hand

    # The last flush that was kept may hold rows from just after its last mark.
    steps, pulls = log.rows(tables.STEPS, thread), log.rows(tables.NEXT_CALLS, thread)
    steps = steps[steps.time >= end]
    pulled = row["pulls"] + int(np.sum((pulls.start >= end) & (pulls.outcome == Outcome.BATCH) & ~pulls.nested))
    if row["marked_steps"] and not row["steps"]:  # the steps' work is of a kind that we cannot see
        ledger[Bucket.forward] += ledger[Bucket.other]
        ledger[Bucket.other] = lost[Bucket.other] = 0
    count = row["marked_steps"] or (row["steps"] + len(steps) if has_model else pulled)
    evaluated = min(count, row["eval_steps"] + int(steps.evaluating.sum()))
    return Thinned(seconds, count, evaluated, row["updates"], pulled, ledger, lost)
