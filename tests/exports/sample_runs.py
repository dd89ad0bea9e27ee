"""Runs built by hand, for the tests of the page, of `watch` and of the exports."""

import sys

import numpy as np
from support.jobs import READ_LINE, Loading, add_monitor
from support.recordings import THREAD, Process, Rank, at

from unstall.cli.main import main
from unstall.store import decoding, notes, tables
from unstall.store import format as fmt
from unstall.timeline import facts
from unstall.timeline.codes import Activity

HOSTILE = "=1+1</script><img src=x onerror=alert(1)><b>é</b>\x1b[2J[red]*a*|`|[l](//x)%{x}&amp;@me\udc80"
# How it reads once what could steer a terminal is spelled out.
SPELLED_OUT = HOSTILE.replace("\x1b", "\\x1b").replace("\udc80", "\\udc80")
SLOW_BATCH = 25


def command(monkeypatch, capsys, *words):
    """Runs the command line in this process. Gives its exit code, output and errors."""
    monkeypatch.setattr(sys, "argv", ["unstall", *map(str, words)])
    try:
        main()
    except SystemExit as ending:
        return ending.code, *capsys.readouterr()


def one_slow_batch(**options):
    """Two epochs of 40 steps of 10 ms, each with one batch of 400 ms from worker 1."""
    batch_ms = [400 if number == SLOW_BATCH else 4 for number in range(40)]
    return Loading(batch_ms, **{"epochs": 2, "boot_ms": 150, **options})


def with_everything(name="Rows"):
    """One rank that gives every section but the ranks'. All its names and lines are `name`."""
    steps = iter(range(1, 1000))

    def after_step(rank):
        if (step := next(steps)) % 20 == 0:
            rank.do(Activity.CHECKPOINT, 60, line=50)
        if step == 40:
            for _ in range(5):
                rank.begin_step(evaluating=True)
                rank.do(Activity.FORWARD, 10)
        if step == 10:
            _probe_layers(rank, name)
        rank.add(tables.SPANS, name=1, start=rank.now - 8, end=rank.now - 2)
        rank.add(tables.SPAN_TOTALS, time=rank.now, name=1, calls=step, total=6 * step, own=6 * step)

    rank = one_slow_batch(after_step=after_step).build()
    rank.loader(name, num_workers=2, prefetch_factor=2, start_method="fork")
    for process in (rank, *rank.others):
        process.writer.note(notes.Name(1, name))
        users_frame = process.stack(READ_LINE) - 1
        process.writer.note(notes.Frame(users_frame, f"{name}.py", READ_LINE, name, True, name))
    rank.others[0].add(tables.TAGS, seq=0, name=1, count=3)
    monitor = add_monitor(rank, cores=64)
    monitor.writer.note(facts.Launch(["python", "train.py", name]))
    monitor.writer.note(notes.Exit(0, at(rank.now)))
    for ms in range(1000, int(rank.now), 100):
        monitor.add(tables.HOST, time=ms, busy=ms * 2, shm_free=1 << 29, disk_read=ms * 1000, memory_free=1 << 35)
        monitor.add(tables.PROCESSES, time=ms, pid=rank.pid, anonymous=10**8, private=10**8)
    return rank


def _probe_layers(rank, name):
    rank.add(tables.LAYER_STEPS, step=10, time=rank.now - 5, calls=3, trained=True)
    for number, (path, parent, ms) in enumerate([("", -1, 0.5), (name, 0, 1), ("head", 0, 2)]):
        rank.writer.note(facts.Layer(number, 0, path, "Linear" if path else "Net", "", 64, [[4]], False))
        rank.add(tables.LAYER_CALLS, step=10, layer=number, parent=parent, forward=ms, backward=ms, nbytes=16)


def long_run(steps, slow_step, slow_ms=300, workers=2, placement=None):
    """Steps of 10 ms that each wait about 1 ms, but for one. Written by numpy, so it may be very long."""
    pid = 100 + (placement[0] if placement else 0) * (workers + 1)
    rank, number = _Bulk(pid), np.arange(steps)
    rank.loader(num_workers=workers, prefetch_factor=2)
    if placement:
        rank.writer.note(facts.Placement(*placement))
    epoch = rank.iterate(workers=workers)
    wait = np.where(number + 1 == slow_step, slow_ms, np.random.default_rng(pid).uniform(0.5, 1.5, steps))
    got = rank.now + np.cumsum(wait + 10) - 10
    phases = [(-wait, Activity.NEXT), (0, Activity.FORWARD), (4, Activity.BACKWARD), (9, Activity.UPDATE), (9.99, 0)]
    marks = [((got + offset) * 1e6).astype(np.uint64) << np.uint64(8) | np.uint64(code) for offset, code in phases]
    rank.extend(fmt.MARKS, np.column_stack(marks).ravel())
    rank.rows(tables.STEPS, time=got - 0.001)
    rank.rows(tables.NEXT_CALLS, start=got - wait, end=got, worker=number % workers, seq=number // workers)
    for index in range(workers):
        worker, own = _Bulk(pid + 1 + index, started_ms=1000.001), slice(index, None, workers)
        worker.writer.note(notes.Worker())
        worker.rows(
            tables.BATCHES, start=(got - wait - 5)[own], end=got[own], seq=number[own] // workers, samples=8, tokens=-1
        )
        rank.add(tables.EPOCH_WORKERS, epoch=epoch, index=index, pid=worker.pid)
        rank.others.append(worker)
    return rank


class _Bulk(Rank):
    blocks = b""

    def rows(self, table, **columns):
        rows = np.zeros(max(map(np.size, columns.values())), decoding.row_type(table))
        for name, values in columns.items():
            rows[name] = at(0) + (values * 1e6).astype(np.int64) if table.columns[name] == tables.INSTANT else values
        self.extend(table.kind, rows)

    def extend(self, kind, rows):
        parts = np.array_split(rows, 1 + rows.nbytes // (1 << 20))
        self.blocks += b"".join(fmt.block(kind, THREAD, part.tobytes()) for part in parts)

    def data(self):
        self.ended = False
        return Process.data(self) + self.blocks + fmt.block(fmt.END, 0, b"")
