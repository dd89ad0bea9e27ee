"""A device's busy intervals, from the events that were recorded at the end of each phase."""

from __future__ import annotations

import math

import numpy as np

from unstall.sources.recorded.numbering import Numbering
from unstall.store import tables
from unstall.store.decoding import Rows
from unstall.store.reader import ProcessLog
from unstall.timeline.arrays import count_before, is_among, last_where, take
from unstall.timeline.codes import SAME_INSTANT_S, USEFUL, Activity, WorkKind
from unstall.timeline.device import Copies, Device, DeviceWork, Syncs
from unstall.timeline.facts import DeviceInfo
from unstall.timeline.model import HostSpans

_KINDS = {Activity.TRANSFER: WorkKind.COPY, Activity.COLLECTIVE: WorkKind.COMMUNICATION}
_KIND_OF = np.array([_KINDS.get(activity, WorkKind.COMPUTE) for activity in range(256)], dtype=np.uint8)


def device_of(log: ProcessLog, thread: int, info: DeviceInfo, spans: HostSpans, stack_numbers: Numbering) -> Device:
    def calls(table: tables.Table) -> Rows:
        rows = log.rows(table)
        return rows.replace(stack=stack_numbers(rows.stack)).sorted_by(rows.start)

    progress = log.rows(tables.DEVICE_PROGRESS, thread)
    unfinished = is_among(spans.activity, USEFUL) & (
        spans.start >= progress.queued.max(initial=-np.inf) - SAME_INSTANT_S
    )
    return Device(
        info,
        _work(progress, spans),
        known_until=float(spans.end[unfinished.argmax()]) if unfinished.any() else math.inf,
        syncs=calls(tables.SYNCS).typed(Syncs),
        copies=calls(tables.TRANSFERS).typed(Copies),
    )


def _work(progress: Rows, spans: HostSpans) -> DeviceWork:
    """The device starts on a phase once it has finished the one before, and the host has begun to queue it."""
    span = count_before(spans.start, progress.queued - SAME_INSTANT_S) - 1
    is_first = np.append(True, spans.activity[1:] != spans.activity[:-1])
    launched = np.fmin(take(spans.start, take(last_where(is_first), span, -1), np.nan), progress.queued)
    start = np.maximum(np.append(-np.inf, progress.done[:-1])[: len(progress)], launched)
    kind = _KIND_OF[take(spans.activity, span, Activity.OTHER)]
    return DeviceWork(np.minimum(start, progress.done), progress.done, kind, launched, progress.queued)
