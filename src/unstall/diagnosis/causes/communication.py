"""Collectives that no compute overlaps, even on the last rank to arrive."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.analysis.devices.calls import work_profile
from unstall.analysis.job import Job
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.collectives import Collectives, collectives_of
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.frameworks.training import framework_in
from unstall.diagnosis.remainder import Portion
from unstall.messages import Message, message
from unstall.timeline.codes import Category, WorkKind
from unstall.timeline.facts import DdpSettings

# The range of what no_sync() saves, as shares of the waits that it removes. It also spares backward the copying of
# gradients, but the one reduction that is left must wait for the slowest rank's whole update.
_LIKELY_LEAST_MOST = (1, 0.75, 1.25)


def communication(job: Job) -> Iterator[Attribution]:
    """What the other ranks wait beyond this goes to the cause that made the last one late."""
    least = min(job.ranks, key=lambda rank: rank.lost[Category.peers])
    lost = job.intervals.communication_s if len(job.ranks) > 1 else float(least.lost[Category.peers])
    if lost <= 0:
        return
    rank = job.in_full(least)
    collectives, ddp = collectives_of(rank), rank.timeline.ddp
    profile = rank.stacks.spread(collectives.start, collectives.end, collectives.lost)
    if traced := rank.timeline.traced:
        profile = work_profile(rank, WorkKind.COMMUNICATION)
    is_ddp = ddp is not None or (traced is not None and traced.is_ddp)
    evidence = [message("communication.cost", seconds=lost / max(1, rank.updates or len(rank.steps)))]
    evidence += _about_ranks(job, rank)
    if ddp:
        evidence.append(message("communication.gradients", nbytes=ddp.gradient_bytes, backend=ddp.backend))
    advice, effects, gain = [], [], Gain.at_most(job.loop_s, lost)
    if _reduces_needlessly(collectives, is_ddp):
        evidence.append(message("communication.accumulates", passes=collectives.steps_an_update))
        advice.append(message("communication.no_sync"))
        saved = lost * collectives.share(collectives.is_repeated)
        gain = Gain.from_savings(job.loop_s, *(saved * share for share in _LIKELY_LEAST_MOST))
        if ddp and ddp.finds_unused:
            effects.append(message("communication.skips_gradients"))
    if ddp and ddp.finds_unused:
        evidence.append(message("communication.finds_unused"))
        advice.append(message("communication.do_not_find"))
    if gain.is_upper_bound:
        advice.append(_by_phase(collectives, is_ddp, ddp, effects))
    frameworks = framework_in(line for stack in profile.seconds for line in stack)
    fix = Fix(message("fix.all", parts=advice), gain, effects, frameworks=frameworks)
    title, ranks = message("communication.title"), [each.number for each in job.ranks]
    yield Attribution("communication", title, lost, Portion(), profile, evidence, fix, ranks=ranks)


def _about_ranks(job: Job, rank: Rank) -> Iterator[Message]:
    hosts = {each.process.host for each in job.ranks}
    if len(job.ranks) < max(2, rank.world_size):
        yield message("communication.ranks_missing")
    elif all(hosts):
        yield message("communication.one_host") if len(hosts) == 1 else message("communication.hosts", hosts=len(hosts))


def _reduces_needlessly(collectives: Collectives, is_ddp: bool) -> bool:
    """A sharded model, which also has collectives in forward, needs those of every backward pass."""
    is_replicated = is_ddp or collectives.share(collectives.in_forward) < thresholds.SHARDED_FORWARD_SHARE
    return is_replicated and collectives.share(collectives.is_repeated) >= thresholds.REPEATED_REDUCTIONS_SHARE


def _by_phase(collectives: Collectives, is_ddp: bool, ddp: DdpSettings | None, effects: list[Message]) -> Message:
    """The advice for the phase that waits longest. It adds that advice's side effects to `effects`."""
    forward, backward = collectives.share(collectives.in_forward), collectives.share(collectives.in_backward)
    if 1 - backward - forward > max(backward, forward):
        return message("communication.call_less")
    effects.append(message("communication.larger_update"))
    if not is_ddp and forward >= thresholds.SHARDED_FORWARD_SHARE:
        return message("communication.shard_less")
    if forward > backward:
        return message("communication.in_forward")
    if ddp and ddp.has_hook:
        return message("communication.reduce_less")
    effects.append(message("communication.rounds"))
    return message("fix.all", parts=[message("communication.reduce_less"), message("communication.compress")])
