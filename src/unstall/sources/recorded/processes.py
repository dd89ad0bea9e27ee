"""The processes of one host, and what its monitors sampled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unstall.sources.recorded.numbering import stack_of
from unstall.store import notes, tables
from unstall.store.decoding import NANOSECOND
from unstall.store.reader import ProcessLog, rows_of
from unstall.timeline import facts
from unstall.timeline.arrays import max_by
from unstall.timeline.host import CpuTotals, GpuReadings, Host, HostReadings, Monitor, ProcessReadings, StolenTime
from unstall.timeline.process import Crash, Exit, Position, Process, SpanTotal


def host_of(logs: Sequence[ProcessLog]) -> Host:
    cpu = rows_of(logs, tables.USAGE).typed(CpuTotals)
    # A process gives an account of itself at every write, also in a hang.
    last_heard = np.fmax(max_by(cpu.process, cpu.time, len(logs)), [log.origin for log in logs]).tolist()
    processes = list(map(_process, logs, last_heard))
    monitors = [_monitor(log, each, each.machine) for log, each in zip(logs, processes, strict=True) if each.machine]
    return Host(processes, cpu, monitors)


def _process(log: ProcessLog, last_heard: float) -> Process:
    affinity, ending, stopped, crash = (
        log.last(notes.Affinity),
        log.last(notes.Exit),
        log.last(notes.Stopped),
        log.last(notes.Crash),
    )
    return Process(
        host=log.process.host,
        pid=log.process.pid,
        is_worker=log.is_worker,
        started=log.origin,
        last_heard=last_heard,
        ended=log.ended,
        booted=log.process.unix_time - log.origin,
        python=log.process.python,
        torch=log.process.torch,
        affinity=affinity.cores if affinity else (),
        environment=log.last(facts.Environment),
        switched=log.notes(facts.Switched),
        machine=log.last(facts.Machine),
        launch=log.last(facts.Launch),
        exit=Exit(ending.code, ending.time * NANOSECOND, ending.ended) if ending else None,
        stopped=stopped.reason if stopped else None,
        crash=Crash(crash.error, crash.message, stack_of(log, crash.stack), crash.unix_time) if crash else None,
        position=_position(log),
        fetches=log.fetches,
        asked=log.last(facts.Asked),
        traces=log.notes(facts.Trace),
        operators=log.notes(facts.Operator),
        has_own_profiler=bool(log.notes(notes.TraceYielded)),
        span_totals={
            name: SpanTotal(int(row.calls[0]), float(row.total[0]), float(row.own[0]))
            for name, row in log.last_rows(tables.SPAN_TOTALS)
        },
        counts={name: float(row.total[0]) for name, row in log.last_rows(tables.COUNTS)},
        reads_from=log.notes(facts.ReadsFrom),
        problems=log.notes(facts.Problem),
        dropped_records=sum(gap.records for gap in log.notes(notes.Gap)),
        recorded_bytes=log.size,
    )


def _position(log: ProcessLog) -> Position | None:
    """None if the process has gone on since it last said where it stood."""
    note = log.last(notes.Standing)
    if note is None or note.time == note.since:
        return None
    time = note.time * NANOSECOND
    if log.is_worker and time <= log.rows(tables.BATCHES).end.max(initial=-np.inf):
        return None
    stack, *others = (stack_of(log, number) for number in (note.stack, *note.other_threads))
    since = note.since * NANOSECOND
    return Position(time, since, note.is_stalled, note.activity, note.stage, stack, note.blocked_on, others)


def _monitor(log: ProcessLog, process: Process, machine: facts.Machine) -> Monitor:
    no_gpus = log.last(notes.NoGpus)
    return Monitor(
        process,
        machine,
        host=log.rows(tables.HOST).typed(HostReadings),
        stolen=log.rows(tables.STOLEN).typed(StolenTime),
        processes=log.rows(tables.PROCESSES).typed(ProcessReadings),
        programs={note.pid: note.name for note in log.notes(notes.Command)},
        gpus=log.notes(facts.Gpu),
        gpu_readings=log.rows(tables.GPUS).typed(GpuReadings),
        why_no_gpus=no_gpus.reason if no_gpus else None,
    )
