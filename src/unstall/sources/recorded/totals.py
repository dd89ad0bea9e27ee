"""The part of a loop that the cap on disk left only totals of: its start or, in format 1, its end."""

from __future__ import annotations

import numpy as np

from unstall.store import notes, tables
from unstall.store.reader import ProcessLog
from unstall.store.tables import FOLDED_SLOTS, PAUSED
from unstall.timeline.codes import Category, Outcome, category_of
from unstall.timeline.model import HostSpans, Totals


def earlier_note(thread: int, known_from: float, totals: Totals) -> notes.EarlierLoop:
    host_time, lost = (
        dict(zip(Category.__members__, each.tolist(), strict=True)) for each in (totals.host_time, totals.lost)
    )
    counts = totals.steps, totals.eval_steps, totals.updates, totals.batches
    return notes.EarlierLoop(thread, known_from, totals.seconds, *counts, host_time, lost)


def earlier_totals(note: notes.EarlierLoop) -> Totals:
    host_time, lost = (
        np.array([named.get(each.name, 0.0) for each in Category]) for named in (note.host_time, note.lost)
    )
    return Totals(note.seconds, note.steps, note.eval_steps, note.updates, note.batches, host_time, lost)


def has_totals(log: ProcessLog, thread: int) -> bool:
    return bool(log.count(tables.FOLDED, thread))


def totals_of(log: ProcessLog, thread: int, spans: HostSpans) -> Totals | None:
    if not has_totals(log, thread):
        return None
    row = {name: column[-1].item() for name, column in vars(log.rows(tables.FOLDED, thread)).items()}
    marked = log.rows(tables.MARKED_STEPS, thread).time
    end = float(spans.end[-1] if len(spans) else marked.max(initial=log.origin))
    if (seconds := row["until"] - end) <= 0:
        return Totals()
    host_time, lost = np.zeros((2, len(Category)))
    for slot in range(FOLDED_SLOTS):
        category = Category.gc if slot == PAUSED else category_of(slot)
        host_time[category] += row[f"spent_{slot}"]
        lost[category] += row[f"lost_{slot}"]
    host_time[Category.other] += seconds - host_time.sum()  # around a step that was marked by hand
    if row["marked_steps"] and not row["steps"]:  # the steps' work is of a kind that we cannot see
        host_time[Category.forward] += host_time[Category.other]
        host_time[Category.other] = lost[Category.other] = 0
    # The last flush that was kept may hold rows from just after its last mark.
    steps, calls = log.rows(tables.STEPS, thread), log.rows(tables.NEXT_CALLS, thread)
    has_model, steps = len(steps) or len(marked), steps[steps.time >= end]
    batches = row["pulls"] + int(np.sum((calls.start >= end) & (calls.outcome == Outcome.BATCH) & ~calls.nested))
    count = row["marked_steps"] or (row["steps"] + len(steps) if has_model else batches)
    evaluated = min(count, row["eval_steps"] + int(steps.evaluating.sum()))
    return Totals(seconds, count, evaluated, row["updates"], batches, host_time, lost)
