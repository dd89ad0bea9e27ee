"""Chrome's trace JSON, which Perfetto opens: a track for each process, and an arrow from each batch to its step."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unstall.analysis.arrays import take
from unstall.analysis.flat_tables import pulls_for
from unstall.analysis.job import Job
from unstall.analysis.job_clock import JobClock
from unstall.analysis.layer_spans import layer_spans
from unstall.analysis.ledger import Bucket
from unstall.analysis.loaders import Loader
from unstall.analysis.slices import phases
from unstall.analysis.stacks import TRAINER
from unstall.analysis.step_range import StepRange
from unstall.analysis.trainer import Trainer
from unstall.report.files import replacing
from unstall.store.columns import Array, Columns
from unstall.store.tables import SPANS
from unstall.timeline.codes import Outcome

Event = dict[str, Any]
_INSIDE_S = 1e-8


def write(job: Job, out: Path, steps: StepRange) -> list[Path]:
    clock, ids = JobClock(job), itertools.count(1)
    lead_s = max(clock.zero(trainer.log) - _earliest(trainer) for trainer in job.one_at_a_time())
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    with replacing(out) as file:
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
        ranks = (_Rank(trainer, steps, clock.zero(trainer.log) - lead_s, ids) for trainer in job.one_at_a_time())
        for number, event in enumerate(event for rank in ranks for event in rank.events()):
            file.write(f"{',' if number else ''}\n{encode(event)}".encode())
        file.write(b"\n]}\n")
    return [out]


def _earliest(trainer: Trainer) -> float:
    """Viewers take no negative time, and a batch may have been begun before the loop was."""
    starts = (rows.start for loader in trainer.loaders for rows in (loader.batches, loader.epochs))
    return min([trainer.start, *(float(each.min(initial=np.inf)) for each in starts)])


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


class _Rank:
    """Process ids are our own, since the real ones repeat across hosts; the real ones are in the names."""

    def __init__(self, trainer: Trainer, steps: StepRange, zero: float, ids: Iterator[int]) -> None:
        self.trainer, self.steps, self.zero, self.ids = trainer, steps, zero, ids
        self.start, self.end = steps.window(trainer)
        self._pids: dict[int, int] = {}
        self._tracks: dict[tuple[int, str], _Track] = {}
        self._roles = {TRAINER: "trainer"}
        for loader in trainer.loaders:
            for process, index in zip(loader.workers.process.tolist(), loader.workers.index.tolist(), strict=True):
                self._roles[process] = f"{loader.name} worker {index}"

    def events(self) -> Iterator[Event]:
        yield from self._trainer()
        for span in layer_spans(self.trainer, self.start, self.end):
            yield self._track(TRAINER, "layers").slice(span.name, span.phase, span.start, span.end, type=span.type)
        for loader in self.trainer.loaders:
            yield from self._loader(loader)
        yield from self._spans()
        yield from self._names()

    def _track(self, process: int, name: str) -> _Track:
        if process not in self._pids:
            self._pids[process] = next(self.ids)
        if (process, name) not in self._tracks:
            self._tracks[process, name] = _Track(self._pids[process], next(self.ids), self.zero)
        return self._tracks[process, name]

    def _overlapping(self, rows: Columns) -> Columns:
        return rows[(rows.end > self.start) & (rows.start < self.end)]

    def _trainer(self) -> Iterator[Event]:
        trainer, rows = self.trainer, self.steps.rows(self.trainer)
        track, steps = self._track(TRAINER, "steps"), trainer.steps[rows.start : rows.stop]
        for row, (start, end, is_eval, lost) in zip(rows, _rows(steps, "start", "end", "is_eval", "lost"), strict=True):
            lost_ms = _ms(lost) if trainer.is_timed else None
            yield track.slice(
                "evaluation step" if is_eval else "step", "step", start, end, step=row + 1, lost_ms=lost_ms
            )
        track, segments = self._track(TRAINER, "phases"), phases(self._overlapping(trainer.timeline))
        for start, end, bucket, lost in _rows(segments, "start", "end", "bucket", "lost"):
            yield track.slice(Bucket(bucket).name, "phase", start, end, **({"lost_ms": _ms(lost)} if lost else {}))
            if lost and trainer.device != "cpu":
                yield self._track(TRAINER, "device").slice("device idle", "device", max(start, end - lost), end)

    def _loader(self, loader: Loader) -> Iterator[Event]:
        workers, made = loader.workers, loader.batches
        starts = workers.replace(start=loader.epochs.start[workers.epoch], end=workers.ready)
        for process, start, end in _rows(self._overlapping(starts[starts.is_new]), "process", "start", "end"):
            yield self._track(process, "batches").slice("starting", "worker", start, end)
        pulls = pulls_for(loader, self.trainer, self.steps)
        step, is_shown = np.full(len(made) + 1, -1), np.append((made.end > self.start) & (made.start < self.end), False)
        step[pulls.batch], is_shown[pulls.batch] = pulls.step, True
        made = made.replace(step=step[:-1], used_at=take(self._work_begins(), step[:-1], -np.inf))[is_shown[:-1]]
        columns = "process", "start", "end", "collate", "sent", "send", "outcome", "samples", "epoch", "step", "used_at"
        for process, start, end, collate, sent, send, outcome, samples, epoch, used_by, used_at in _rows(
            made, *columns
        ):
            track = self._track(process, "batches" if process != TRAINER else f"batches of {loader.name}")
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
                yield self._track(TRAINER, "phases").arrow_end("f", number, used_at)

    def _work_begins(self) -> Array:
        """For each step, the start of its first phase; with no work seen, its last instant."""
        steps, starts = self.trainer.steps, self.trainer.timeline.start
        following = take(starts, np.searchsorted(starts, steps.time - _INSIDE_S), np.inf)
        return np.minimum(following, steps.end - 2 * _INSIDE_S)

    def _spans(self) -> Iterator[Event]:
        for process, log in enumerate(self.trainer.logs):
            names = log.names()
            for thread in log.threads(SPANS.kind):
                spans = self._overlapping(log.rows(SPANS, thread))
                for name, start, end in _rows(spans[np.lexsort((-spans.end, spans.start))], "name", "start", "end"):
                    yield self._track(process, f"spans, thread {thread}").slice(names.get(name, ""), "span", start, end)

    def _names(self) -> Iterator[Event]:
        for process, pid in self._pids.items():
            real = self.trainer.logs[process].process
            name = f"rank {self.trainer.rank} {self._roles.get(process, 'worker')} ({real.host}, pid {real.pid})"
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        for (_, name), track in self._tracks.items():
            yield {"ph": "M", "name": "thread_name", "pid": track.pid, "tid": track.tid, "args": {"name": name}}


def _rows(table: Columns, *names: str) -> Iterator[tuple[Any, ...]]:
    return zip(*(getattr(table, name).tolist() for name in names), strict=True)


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
