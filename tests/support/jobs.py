"""Whole jobs built by hand: a rank, a loader whose batches take given times, and a machine with cores to spare."""

import itertools
from dataclasses import dataclass, field

from support.recordings import Process, Rank
from unstall.store import notes, tables
from unstall.timeline import facts
from unstall.timeline.codes import Outcome, Stage, ThreadState

READ_LINE, INIT_LINE = 20, 30


@dataclass
class Loading:
    batch_ms: list
    step_ms: float = 10
    workers: int = 2
    prefetch: int = 2
    epochs: int = 1
    persistent: bool = False
    boot_ms: float = 0.0
    on_cpu: bool = False
    cores: int = 64
    rank: tuple | None = None
    settings: dict = field(default_factory=dict)
    batch: dict = field(default_factory=dict)  # further columns of each batch
    fingerprint: object = None  # from the worker and its batch's number
    beside: dict = field(default_factory=dict)  # for each table that says more of a batch, its columns
    after_next_ms: float = 0.0
    after_step: object = None  # called with the rank

    def build(self, pid=100, host="host"):
        rank = Rank(pid, host=host)
        rank.loader(
            num_workers=self.workers,
            prefetch_factor=self.prefetch if self.workers else None,
            **{"persistent_workers": self.persistent, "start_method": "fork", **self.settings},
        )
        rank.writer.note(notes.Affinity(list(range(self.cores))))
        if self.rank:
            rank.writer.note(facts.Placement(*self.rank))
        pids, workers = itertools.count(pid + 1), []
        for number in range(self.epochs):
            generation = number if self.persistent else 0
            if not generation:
                workers = [Process(next(pids), rank.now + 0.001, host) for _ in range(self.workers)]
                rank.others += workers
            self._epoch(rank, workers, generation)
        return rank

    def _epoch(self, rank, workers, generation):
        epoch = rank.iterate(workers=len(workers), generation=generation, stack=rank.stack(2))
        dispatched = [rank.now] * (len(workers) * self.prefetch)
        free_at = [self._start(rank, epoch, index, worker, generation) for index, worker in enumerate(workers)]
        for number, ms in enumerate(self.batch_ms):
            if workers:
                index, seq = number % len(workers), number // len(workers)
                start = max(dispatched[number], free_at[index])
                free_at[index] = self._fetch(workers[index], start, ms, index, generation=generation, seq=seq)
                rank.next_batch(epoch, max(0.01, free_at[index] - rank.now), worker=index)
                dispatched.append(rank.now)
            else:
                self._fetch(rank, rank.now, ms, 0, in_process=True, generation=epoch, seq=number)
                rank.next_batch(epoch, ms, cpu=ms * self.on_cpu)
            if self.after_next_ms:
                rank.spend(self.after_next_ms)
            rank.step(self.step_ms)
            if self.after_step:
                self.after_step(rank)
        rank.next_batch(epoch, outcome=Outcome.END)

    def _start(self, rank, epoch, index, worker, generation):
        ready = rank.now + (0 if generation else self.boot_ms)
        if not generation:
            worker.writer.note(notes.Worker())
            worker.sample(rank.now, ready, INIT_LINE, stage=Stage.START)
        rank.add(tables.EPOCH_WORKERS, epoch=epoch, index=index, pid=worker.pid)
        worker.add(tables.FETCHERS, generation=generation, start=ready, end=ready)
        return ready

    def _fetch(self, process, start, ms, worker, **row):
        state = ThreadState.ON_CPU if self.on_cpu else ThreadState.BLOCKED
        process.sample(start, start + ms, READ_LINE, state, Stage.FETCH)
        row["fingerprint"] = self.fingerprint(worker, row["seq"]) if self.fingerprint and row["seq"] < 16 else 0
        columns = {"samples": 8, "tensors": 1, "nbytes": 128, "tokens": -1, "positions": -1, "cpu": ms * self.on_cpu}
        process.add(tables.BATCHES, start=start, end=start + ms, **{"first": ms / 8, **columns, **self.batch, **row})
        key = {name: row.get(name, 0) for name in ("in_process", "generation", "seq")}
        for table, values in self.beside.items():
            process.add(table, **key, **values)
        return start + ms


def add_monitor(rank, cores=64, shm_size=1 << 30, quota=None):
    monitor = Process(1)
    monitor.writer.note(facts.Machine(cores, list(range(cores)), quota, 1 << 36, shm_size, 17e-9, 1e-9))
    rank.others.append(monitor)
    return monitor


def with_cpu_steal(rank, share):
    """On a virtual machine whose host takes this share of a core."""
    monitor = add_monitor(rank)
    for time in (0, rank.now):
        monitor.add(tables.HOST, time=time, shm_free=1 << 30)
        monitor.add(tables.STOLEN, time=time, stolen=share * time)
    return rank
