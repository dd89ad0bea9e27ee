"""Why a job has stopped getting on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.ranks.hang import IN_LOADER, MAY_WAIT_FOR_OTHERS, Doing, ProcessState, hung_for, process_states
from unstall.diagnosis.hazards.ranks import uneven_ranks
from unstall.results.findings import Hazard
from unstall.wording import duration, ranks_named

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
    processes: list[ProcessState]

    def as_hazard(self) -> Hazard:
        return Hazard(
            "hang", f"No step for {duration(self.stalled_s)}", [self.likely_cause], self.fix, ranks=self.ranks
        )


def find_hang(job: Job) -> Hang | None:
    if (stalled_s := hung_for(job)) is None:
        return None
    processes = process_states(job)
    cause, fix, ranks = next(_explanations(job, processes))
    return Hang(stalled_s, cause, fix, ranks, processes)


def _explanations(job: Job, processes: list[ProcessState]) -> Iterator[tuple[str, str, list[int]]]:
    """The most telling first."""
    ranks = [each for each in processes if each.loader is None]
    in_loader = {each.rank for each in ranks if each.doing in IN_LOADER}
    workers = [each for each in processes if each.loader is not None and each.rank in in_loader]
    for worker in workers:
        name = f"A worker of the {worker.loader} loader (process {worker.pid})"
        if worker.doing == Doing.SILENT:
            cause = f"{name} has been silent for {duration(worker.for_s)}: it is dead, stopped, or holds the GIL."
            yield (
                cause,
                "Look for an out-of-memory kill in dmesg; DataLoader(timeout=...) makes this an error.",
                [worker.rank],
            )
        elif worker.blocked_on == "lock" and worker.doing != Doing.IDLE and not worker.other_threads:
            cause = (
                f"{name} waits for a lock that no thread of its own can release: one that was held when it was forked."
            )
            yield cause, 'multiprocessing_context="spawn", or create the lock or client in the worker.', [worker.rank]
    for hazard in uneven_ranks(job):
        yield f"{hazard.evidence[0]} The others wait for it in a collective.", hazard.fix, hazard.ranks
    for worker in sorted(workers, key=lambda each: -(each.for_s or 0)):
        if worker.doing not in (Doing.IDLE, Doing.ENDED, Doing.MOVING, Doing.SILENT):
            blocked = _BLOCKED_ON.get(worker.blocked_on or "")
            cause = f"A worker of the {worker.loader} loader is still {worker.doing}" + (
                f", blocked {blocked}." if blocked else "."
            )
            yield cause, "Give its reads a timeout, and see its line below.", [worker.rank]
    missing = sorted(set(range(job.ranks[0].world_size)) - {each.rank for each in ranks})
    absent = [each for each in ranks if each.doing not in MAY_WAIT_FOR_OTHERS]
    if absent and len(absent) < len(ranks):
        first = absent[0]
        late = [each.rank for each in absent if each.doing == first.doing]
        state = {Doing.ENDED: "has ended", Doing.SILENT: "is dead or stopped"}.get(first.doing, f"is {first.doing}")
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
