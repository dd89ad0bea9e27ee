"""Whole jobs built by hand: a trainer, a loader whose batches take given times, and a machine with cores to spare."""

import itertools
from dataclasses import dataclass, field

from support.recordings import Process, Trainer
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
    after_pull_ms: float = 0.0
    after_step: object = None  # called with the trainer

    def build(self, pid=100, host="host"):
        trainer = Trainer(pid, host=host)
        trainer.loader(
            num_workers=self.workers,
            prefetch_factor=self.prefetch if self.workers else None,
            **{"persistent_workers": self.persistent, "start_method": "fork", **self.settings},
        )
        trainer.writer.note(notes.Affinity(list(range(self.cores))))
        if self.rank:
            trainer.writer.note(facts.Placement(*self.rank))
        pids, workers = itertools.count(pid + 1), []
        for number in range(self.epochs):
            generation = number if self.persistent else 0
            if not generation:
                workers = [Process(next(pids), trainer.now + 0.001, host) for _ in range(self.workers)]
                trainer.others += workers
            self._epoch(trainer, workers, generation)
        return trainer

    def _epoch(self, trainer, workers, generation):
        epoch = trainer.iterate(workers=len(workers), generation=generation, stack=trainer.stack(2))
        dealt = [trainer.now] * (len(workers) * self.prefetch)
        free_at = [self._start(trainer, epoch, index, worker, generation) for index, worker in enumerate(workers)]
        for number, ms in enumerate(self.batch_ms):
            if workers:
                index, seq = number % len(workers), number // len(workers)
                start = max(dealt[number], free_at[index])
                free_at[index] = self._make(workers[index], start, ms, index, generation=generation, seq=seq)
                trainer.pull(epoch, max(0.01, free_at[index] - trainer.now), worker=index)
                dealt.append(trainer.now)
            else:
                self._make(trainer, trainer.now, ms, 0, in_process=True, generation=epoch, seq=number)
                trainer.pull(epoch, ms, cpu=ms * self.on_cpu)
            if self.after_pull_ms:
                trainer.spend(self.after_pull_ms)
            trainer.step(self.step_ms)
            if self.after_step:
                self.after_step(trainer)
        trainer.pull(epoch, outcome=Outcome.END)

    def _start(self, trainer, epoch, index, worker, generation):
        ready = trainer.now + (0 if generation else self.boot_ms)
        if not generation:
            worker.writer.note(notes.Worker())
            worker.sample(trainer.now, ready, INIT_LINE, stage=Stage.START)
        trainer.add(tables.EPOCH_WORKERS, epoch=epoch, index=index, pid=worker.pid)
        worker.add(tables.FETCHERS, generation=generation, start=ready, end=ready)
        return ready

    def _make(self, process, start, ms, worker, **row):
        state = ThreadState.ON_CPU if self.on_cpu else ThreadState.BLOCKED
        process.sample(start, start + ms, READ_LINE, state, Stage.FETCH)
        row["fingerprint"] = self.fingerprint(worker, row["seq"]) if self.fingerprint and row["seq"] < 16 else 0
        columns = {"samples": 8, "tensors": 1, "nbytes": 128, "tokens": -1, "positions": -1, "cpu": ms * self.on_cpu}
        process.add(tables.BATCHES, start=start, end=start + ms, **{"first": ms / 8, **columns, **self.batch, **row})
        return start + ms


def add_monitor(trainer, cores=64, shm_size=1 << 30, quota=None):
    monitor = Process(1)
    monitor.writer.note(facts.Machine(cores, list(range(cores)), quota, 1 << 36, shm_size, 17e-9, 1e-9))
    trainer.others.append(monitor)
    return monitor


def robbed(trainer, share):
    """On a virtual machine whose host takes this share of a core."""
    monitor = add_monitor(trainer)
    for time in (0, trainer.now):
        monitor.add(tables.HOST, time=time, shm_free=1 << 30)
        monitor.add(tables.STOLEN, time=time, stolen=share * time)
    return trainer
