"""The lost time that no cause has answered for."""

from __future__ import annotations

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loop.host_time import by_category
from unstall.analysis.loop.idle import gaps_of
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.lines import category_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.remainder import Portion
from unstall.diagnosis.runner import Attributed
from unstall.messages import Message, message
from unstall.timeline.codes import LOADER_CATEGORIES, Category
from unstall.timeline.intervals import overlap
from unstall.timeline.table import Floats

_LINES_NAMED = 3


def unexplained(job: Job, attributed: Attributed, smallest_s: float) -> Attribution | None:
    """That of the rank with the most left, since the others wait for it."""
    own = {number: left.copy() for number, left in attributed.unattributed.items()}
    if not own:
        return None
    explained = sum(each.lost_s for each in attributed.attributions if each.cause == "communication")
    for left in own.values():
        # Beyond what the last rank to arrive waits, a wait in collectives is another rank's lateness.
        waited = job.intervals.communication_s if len(job.ranks) > 1 else left[Category.peers]
        left[Category.peers] = max(0.0, waited - explained)
    if not any(rank.has_model for rank in job.ranks):  # the loop's code is then the work itself
        for left in own.values():
            left[Category.other] = 0
    worst = max(own, key=lambda number: own[number].sum())
    left, lost = own[worst], float(own[worst].sum())
    if lost < smallest_s:
        return None
    rank = job.in_full(next(each for each in job.ranks if each.number == worst))
    at_fault = [number for number, each in own.items() if each.sum() >= thresholds.AT_FAULT_SHARE * lost]
    evidence, left = _without_device_gaps(rank, left)
    named = [each for each in Category if left[each] >= thresholds.NAMED_WAIT_SHARE * lost]
    if evidence and left.sum() < lost / 2:
        fix, title = Fix(message("trace.look_at_gaps")), message("trace.gaps_title")
        return Attribution("unexplained", title, lost, Portion(), Profile(), evidence, fix, ranks=at_fault)
    named = sorted(named or [Category(int(left.argmax()))], key=lambda each: -left[each])
    profile = Profile(category_profile(rank, each).scaled(left[each] / max(rank.lost[each], 1e-9)) for each in named)
    parts = [message("unexplained.part", category=each.name, seconds=float(left[each])) for each in named]
    evidence.append(message("unexplained.parts", parts=parts))
    evidence += [
        message("unexplained.line" if hot.where.line else "trace.in_call", where=hot.where, seconds=hot.lost_s)
        for hot in profile.hottest()[:_LINES_NAMED]
    ]
    if rank.unknown and not job.is_traced:
        evidence.append(message("unexplained.missing", missing=sorted(data.name for data in rank.unknown)))
    return Attribution(
        "unexplained",
        message("unexplained.title"),
        lost,
        Portion(),
        profile,
        evidence,
        Fix(_next_command(job, named[0]), Gain.at_most(job.loop_s, lost)),
        ranks=at_fault,
    )


def _without_device_gaps(rank: Rank, left: Floats) -> tuple[list[Message], Floats]:
    """What a trace says of the gaps that are not the host's doing, and what is left by category without them."""
    if not (gaps := [gaps_of(each, rank.start, rank.end) for each in rank.timeline.devices if each.shows_gaps]):
        return [], left
    queued, unknown = (
        np.mean([overlap(rank.spans, each) for each in sets], axis=0)
        for sets in ([each.queued for each in gaps], [each.unknown for each in gaps])
    )
    smallest = thresholds.NAMED_WAIT_SHARE * left.sum()
    said = message("trace.queued", seconds=queued.sum()), message("trace.unknown_gaps", seconds=unknown.sum())
    evidence = [each for each, gaps in zip(said, (queued, unknown), strict=True) if gaps.sum() >= smallest]
    return evidence, np.maximum(left - by_category(rank.spans.category, queued + unknown), 0)


def _next_command(job: Job, largest: Category) -> Message:
    if job.is_traced:
        return message("unexplained.record")
    return message("unexplained.profile_loader" if largest in LOADER_CATEGORIES else "unexplained.trace")
