"""Chrome's trace JSON, which Perfetto opens: a track for each process, and an arrow from each batch to its step."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from unstall.analysis.flat_tables import calls_for
from unstall.analysis.job import Job
from unstall.analysis.layers.spans import layer_spans
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loop.slices import phases
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.clock import JobClock
from unstall.analysis.step_range import StepRange
from unstall.report.files import replacing
from unstall.timeline.arrays import take
from unstall.timeline.codes import Category, Outcome
from unstall.timeline.model import MAIN
from unstall.timeline.table import Array, Intervals, Table

Event = dict[str, Any]
R = TypeVar("R", bound=Intervals)
_INSIDE_S = 1e-8


def write(job: Job, out: Path, steps: StepRange) -> list[Path]:
    clock, ids = JobClock(job), itertools.count(1)
    lead_s = max(clock.zero(rank) - _earliest(rank) for rank in job.each())
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    with replacing(out) as file:
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
        ranks = (_RankTracks(rank, steps, clock.zero(rank) - lead_s, ids) for rank in job.each())
        for number, event in enumerate(event for rank in ranks for event in rank.events()):
            file.write(f"{',' if number else ''}\n{encode(event)}".encode())
        file.write(b"\n]}\n")
    return [out]


def _earliest(rank: Rank) -> float:
    """Viewers take no negative time, and a batch may have been begun before the loop was."""
    starts = (rows.start for loader in rank.loaders for rows in (loader.batches, loader.epochs))
    return min([rank.start, *(float(each.min(initial=np.inf)) for each in starts)])


@dataclass(frozen=True)
class _Track:
    pid: int
    tid: int
    zero: float

    def slice(self, name: str, category: str, start: float, end: float, **args: object) -> Event:
        """Both ends are rounded, not the length, so that neighbours touch and never overlap."""
        event = self._at(start, ph="X", name=name, cat=category, dur=(self._ns(end) - self._ns(start)) / 1000)
        return {**event, "args": args} if args else event

    def arrow_end(self, phase: str, number: int, instant: float) -> Event:
        """It binds to the slice that begins at `instant`."""
        return self._at(instant + _INSIDE_S, ph=phase, name="batch", cat="flow", id=number, bp="e")

    def _at(self, instant: float, **fields: object) -> Event:
        return {**fields, "pid": self.pid, "tid": self.tid, "ts": self._ns(instant) / 1000}

    def _ns(self, instant: float) -> int:
        return max(0, round((instant - self.zero) * 1e9))


class _RankTracks:
    """Process ids are our own, since the real ones repeat across hosts; the real ones are in the names."""

    def __init__(self, rank: Rank, steps: StepRange, zero: float, ids: Iterator[int]) -> None:
        self.rank, self.steps, self.zero, self.ids = rank, steps, zero, ids
        self.start, self.end = steps.window(rank)
        self._pids: dict[int, int] = {}
        self._tracks: dict[tuple[int, str], _Track] = {}
        self._roles = {MAIN: "trainer"}
        for loader in rank.loaders:
            for process, index in zip(loader.workers.process.tolist(), loader.workers.index.tolist(), strict=True):
                self._roles[process] = f"{loader.name} worker {index}"

    def events(self) -> Iterator[Event]:
        yield from self._training_process()
        for span in layer_spans(self.rank, self.start, self.end):
            yield self._track(MAIN, "layers").slice(span.name, span.phase, span.start, span.end, type=span.type)
        for loader in self.rank.loaders:
            yield from self._loader(loader)
        yield from self._spans()
        yield from self._names()

    def _track(self, process: int, name: str) -> _Track:
        if process not in self._pids:
            self._pids[process] = next(self.ids)
        if (process, name) not in self._tracks:
            self._tracks[process, name] = _Track(self._pids[process], next(self.ids), self.zero)
        return self._tracks[process, name]

    def _overlapping(self, rows: R) -> R:
        return rows[(rows.end > self.start) & (rows.start < self.end)]

    def _training_process(self) -> Iterator[Event]:
        rank, rows = self.rank, self.steps.rows(self.rank)
        track, steps = self._track(MAIN, "steps"), rank.steps[rows.start : rows.stop]
        for row, (start, end, is_eval, lost) in zip(rows, _rows(steps, "start", "end", "is_eval", "lost"), strict=True):
            lost_ms = _ms(lost) if rank.is_timed else None
            yield track.slice(
                "evaluation step" if is_eval else "step", "step", start, end, step=row + 1, lost_ms=lost_ms
            )
        track, spans = self._track(MAIN, "phases"), phases(self._overlapping(rank.spans))
        for start, end, category, lost in _rows(spans, "start", "end", "category", "lost"):
            yield track.slice(Category(category).name, "phase", start, end, **({"lost_ms": _ms(lost)} if lost else {}))
            if lost and rank.device != "cpu":
                yield self._track(MAIN, "device").slice("device idle", "device", max(start, end - lost), end)

    def _loader(self, loader: Loader) -> Iterator[Event]:
        workers, fetched = loader.workers, loader.batches
        begun = loader.epochs.start[workers.epoch]
        rows = np.flatnonzero(workers.is_new & (workers.ready > self.start) & (begun < self.end))
        for process, start, end in zip(
            *(each[rows].tolist() for each in (workers.process, begun, workers.ready)), strict=True
        ):
            yield self._track(process, "batches").slice("starting", "worker", start, end)
        next_calls = calls_for(loader, self.rank, self.steps)
        step, is_shown = (
            np.full(len(fetched) + 1, -1),
            np.append((fetched.end > self.start) & (fetched.start < self.end), False),
        )
        step[next_calls.batch], is_shown[next_calls.batch] = next_calls.step, True
        fetched, step = fetched[is_shown[:-1]], step[:-1][is_shown[:-1]]
        columns = _rows(fetched, "process", "start", "end", "collate", "sent", "send", "outcome", "samples", "epoch")
        uses = zip(columns, step.tolist(), take(self._work_begins(), step, -np.inf).tolist(), strict=True)
        for (process, start, end, collate, sent, send, outcome, samples, epoch), used_by, used_at in uses:
            track = self._track(process, "batches" if process != MAIN else f"batches of {loader.name}")
            name = {Outcome.BATCH: "batch", Outcome.END: "end of data"}.get(outcome, "failed batch")
            args = {"loader": loader.name, "epoch": epoch + 1, "samples": samples}
            yield track.slice(name, "batch", start, end, **args, **({"step": used_by + 1} if used_by >= 0 else {}))
            if 0 < collate < end - start:
                yield track.slice("collate", "batch", end - collate, end)
            if send > 0:
                yield self._track(process, "hand-off").slice("send", "batch", sent - send, sent)
            if used_at > start:
                number = next(self.ids)
                yield track.arrow_end("s", number, start)
                yield self._track(MAIN, "phases").arrow_end("f", number, used_at)

    def _work_begins(self) -> Array:
        """For each step, the start of its first phase; with no work seen, its last instant."""
        steps, starts = self.rank.steps, self.rank.spans.start
        following = take(starts, np.searchsorted(starts, steps.time - _INSIDE_S), np.inf)
        return np.minimum(following, steps.end - 2 * _INSIDE_S)

    def _spans(self) -> Iterator[Event]:
        names, spans = self.rank.timeline.span_names, self._overlapping(self.rank.timeline.user_spans)
        spans = spans[np.lexsort((-spans.end, spans.start, spans.thread, spans.process))]
        for process, thread, name, start, end in _rows(spans, "process", "thread", "name", "start", "end"):
            yield self._track(process, f"spans, thread {thread}").slice(names[name], "span", start, end)

    def _names(self) -> Iterator[Event]:
        for process, pid in self._pids.items():
            real = self.rank.timeline.processes[process]
            name = f"rank {self.rank.number} {self._roles.get(process, 'worker')} ({real.host}, pid {real.pid})"
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        for (_, name), track in self._tracks.items():
            yield {"ph": "M", "name": "thread_name", "pid": track.pid, "tid": track.tid, "args": {"name": name}}


def _rows(table: Table, *names: str) -> Iterator[tuple[Any, ...]]:
    return zip(*(getattr(table, name).tolist() for name in names), strict=True)


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
