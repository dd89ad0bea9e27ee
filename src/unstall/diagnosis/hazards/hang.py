"""Why a job has stopped getting on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unstall.analysis.job import Job
from unstall.analysis.ranks.hang import IN_LOADER, MAY_WAIT_FOR_OTHERS, Doing, ProcessState
from unstall.diagnosis.hazards.ranks import uneven_ranks
from unstall.messages import Message, message

_TELLING_BLOCKERS = ("lock", "socket", "pipe", "fuse", "network", "disk")


class Explanation(NamedTuple):
    cause: Message
    fix: Message
    ranks: Sequence[int]  # at fault


def explanations(job: Job, processes: list[ProcessState]) -> Iterator[Explanation]:
    """The most telling first. There is always one."""
    ranks = [each for each in processes if each.loader is None]
    in_loader = {each.rank for each in ranks if each.doing in IN_LOADER}
    workers = [each for each in processes if each.loader is not None and each.rank in in_loader]
    for worker in workers:
        if worker.doing == Doing.SILENT:
            cause = message("hang.silent_worker", worker=worker)
            yield Explanation(cause, message("hang.look_for_a_kill"), [worker.rank])
        elif worker.blocked_on == "lock" and worker.doing != Doing.IDLE and not worker.other_threads:
            yield Explanation(message("hang.forked_lock", worker=worker), message("hang.spawn"), [worker.rank])
    for hazard in uneven_ranks(job):
        yield Explanation(message("hang.uneven", evidence=hazard.evidence[0]), hazard.fix, hazard.ranks)
    for worker in sorted(workers, key=lambda each: -(each.for_s or 0)):
        if worker.doing not in (Doing.IDLE, Doing.ENDED, Doing.MOVING, Doing.SILENT):
            is_blocked = worker.blocked_on in _TELLING_BLOCKERS
            cause = message("hang.blocked_worker" if is_blocked else "hang.busy_worker", worker=worker)
            yield Explanation(cause, message("hang.time_out"), [worker.rank])
    missing = sorted(set(range(job.ranks[0].world_size)) - {each.rank for each in ranks})
    absent = [each for each in ranks if each.doing not in MAY_WAIT_FOR_OTHERS]
    if absent and len(absent) < len(ranks):
        doing = absent[0].doing
        late = [each.rank for each in absent if each.doing == doing]
        cause = message("hang.late_rank", ranks=late, doing=doing)
        if doing in (Doing.ENDED, Doing.SILENT):
            cause = message("hang.ended_rank" if doing == Doing.ENDED else "hang.silent_rank", ranks=late)
        yield Explanation(cause, message("hang.see_rank"), late)
    if missing and not absent:
        yield Explanation(message("hang.missing_ranks", ranks=missing), message("hang.report_there"), missing)
    if len(ranks) > 1 and not absent:
        yield Explanation(message("hang.all_in_collectives"), message("hang.compare_lines"), [])
    yield Explanation(message("hang.training_thread", doing=ranks[0].doing), message("hang.see_line"), [ranks[0].rank])
