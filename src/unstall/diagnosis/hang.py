"""Why a job has stopped getting on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.standstills import ENDED, IDLE, MOVING, SILENT, Standstill, stalled_for, standstills
from unstall.diagnosis.finding import Hazard
from unstall.wording import counted, duration, ranks_named

_WAITS_FOR_OTHERS = ("waiting for other ranks", "waiting for the device", "in backward", "in forward")
_BLOCKED_ON = {
    "lock": "on a lock",
    "socket": "on a socket",
    "pipe": "on a pipe",
    "fuse": "on a FUSE mount",
    "network": "on a network mount",
    "disk": "on a disk",
}


@dataclass(frozen=True)
class Hang:
    stalled_s: float
    likely_cause: str
    fix: str
    ranks: list[int]  # at fault
    processes: list[Standstill]

    def as_hazard(self) -> Hazard:
        return Hazard(
            "hang", f"No step for {duration(self.stalled_s)}", [self.likely_cause], self.fix, ranks=self.ranks
        )


def find_hang(job: Job) -> Hang | None:
    stalls = [seconds for trainer in job.trainers if (seconds := stalled_for(trainer)) is not None]
    if not stalls:
        return None
    processes = standstills(job)
    cause, fix, ranks = next(_explanations(job, processes))
    return Hang(max(stalls), cause, fix, ranks, processes)


def _explanations(job: Job, processes: list[Standstill]) -> Iterator[tuple[str, str, list[int]]]:
    """The most telling first."""
    ranks = [each for each in processes if each.loader is None]
    in_loader = {each.rank for each in ranks if "batch" in each.doing or "loader" in each.doing}
    workers = [each for each in processes if each.loader is not None and each.rank in in_loader]
    for worker in workers:
        name = f"A worker of the {worker.loader} loader (process {worker.pid})"
        if worker.doing == SILENT:
            cause = f"{name} has been silent for {duration(worker.for_s)}: it is dead, stopped, or holds the GIL."
            yield (
                cause,
                "Look for an out-of-memory kill in dmesg; DataLoader(timeout=...) makes this an error.",
                [worker.rank],
            )
        elif worker.blocked_on == "lock" and worker.doing != IDLE and not worker.other_threads:
            cause = (
                f"{name} waits for a lock that no thread of its own can release: one that was held when it was forked."
            )
            yield cause, 'multiprocessing_context="spawn", or create the lock or client in the worker.', [worker.rank]
    for hazard in uneven_ranks(job):
        yield f"{hazard.evidence[0]} The others wait for it in a collective.", hazard.fix, hazard.ranks
    for worker in sorted(workers, key=lambda each: -(each.for_s or 0)):
        if worker.doing not in (IDLE, ENDED, MOVING, SILENT):
            blocked = _BLOCKED_ON.get(worker.blocked_on or "")
            cause = f"A worker of the {worker.loader} loader is still {worker.doing}" + (
                f", blocked {blocked}." if blocked else "."
            )
            yield cause, "Give its reads a timeout, and see its line below.", [worker.rank]
    missing = sorted(set(range(job.trainers[0].world_size)) - {each.rank for each in ranks})
    absent = [each for each in ranks if each.doing not in _WAITS_FOR_OTHERS]
    if absent and len(absent) < len(ranks):
        first = absent[0]
        late = [each.rank for each in absent if each.doing == first.doing]
        state = {ENDED: "has ended", SILENT: "is dead or stopped"}.get(first.doing, f"is {first.doing}")
        yield f"The other ranks wait for {ranks_named(late)}, which {state}.", "See that rank's line and its log.", late
    if missing and not absent:
        yield (
            f"These ranks may be waiting for {ranks_named(missing)}, of which this folder has nothing.",
            "Run `unstall report` on that host too.",
            missing,
        )
    if len(ranks) > 1 and not absent:
        yield (
            "Every rank is in a collective.",
            "If their lines differ, the ranks have taken different branches; if not, check the network.",
            [],
        )
    yield f"The training thread is {ranks[0].doing}.", "See its line below.", [ranks[0].rank]


def uneven_ranks(job: Job) -> Iterator[Hazard]:
    """A rank whose loader ran out in an epoch in which another rank got more batches."""
    if not any(trainer.is_in_group for trainer in job.trainers):
        return
    by_loader = defaultdict(list)
    for trainer in job.trainers:
        for place, loader in enumerate(trainer.loaders):
            if trainer.trains_on(loader):
                by_loader[place, loader.name].append((trainer.rank, loader.epochs))
    for (_, name), ranks in by_loader.items():
        epochs = min(len(rows) for _, rows in ranks)
        batches, ran_out = (
            np.array([getattr(rows, column)[:epochs] for _, rows in ranks]) for column in ("batches", "ran_out")
        )
        is_short = ran_out & (batches < batches.max(axis=0))
        if is_short.any():
            epoch = int(is_short.any(axis=0).argmax())
            short = [rank for (rank, _), flag in zip(ranks, is_short[:, epoch], strict=True) if flag]
            fewest, most = batches[is_short[:, epoch], epoch].min(), batches[:, epoch].max()
            yield Hazard(
                "uneven_ranks",
                f"Ranks get different numbers of batches from the {name} loader",
                [
                    f"In epoch {epoch + 1}, {ranks_named(short)} ran out after {counted(fewest, 'batch', 'batches')}, "
                    f"while another rank got {most:,} or more."
                ],
                "Give every rank the same number (DistributedSampler, or cut to the shortest), or use model.join().",
                name,
                short,
            )
